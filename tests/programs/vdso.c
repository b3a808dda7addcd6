// Reads the clock, which the vDSO serves.
#include "pace.h"

FRAME void ask_time(void) {
    struct timespec now;
    for (int turn = 0; turn < 5000; turn++) clock_gettime(CLOCK_MONOTONIC, &now);
}

int main(void) {
    while (running()) ask_time();
}
