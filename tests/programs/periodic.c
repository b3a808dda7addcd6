// Repeats every argv[1] microseconds by the wall clock, and spends the first of argv[2] equal parts of each cycle in
// `first`, and the others in `rest`.
#include "pace.h"

static long long cycle, parts;

static inline int is_first_part(void) { return cpu_microseconds(CLOCK_MONOTONIC) % cycle < cycle / parts; }

FRAME void first(void) {
    while (is_first_part()) {}
}

FRAME void rest(void) {
    while (!is_first_part()) {}
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    cycle = atoll(argv[1]);
    parts = atoll(argv[2]);
    while (running()) first(), rest();
}
