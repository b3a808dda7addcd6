// `units COUNT` spends its time in that many of the copies of unit.c that it is linked with, evenly spread.
#include "pace.h"

extern unsigned (*const __start_units[])(unsigned), (*const __stop_units[])(unsigned);

int main(int count, char **arguments) {
    CHECK(count == 2);
    long linked = __stop_units - __start_units, used = atol(arguments[1]);
    for (unsigned turn = 0; running(); turn++) __start_units[turn % used * linked / used](turn);
}
