// Spends PACE_MS by the wall clock in sleeps of 25 microseconds, and then as long at work.
#include <sys/prctl.h>

#include "pace.h"

FRAME void waits(void) {
    long long end = cpu_microseconds(CLOCK_MONOTONIC) + budget_microseconds();
    while (cpu_microseconds(CLOCK_MONOTONIC) < end) nanosleep(&(struct timespec){0, 25000}, NULL);
}

FRAME void works(void) {
    long long end = cpu_microseconds(CLOCK_MONOTONIC) + budget_microseconds();
    while (cpu_microseconds(CLOCK_MONOTONIC) < end) BURN();
}

int main(void) {
    // Otherwise the kernel may prolong each sleep by 50 microseconds.
    CHECK(prctl(PR_SET_TIMERSLACK, 1) == 0);
    gate("ready\n", 6);
    waits(), works();
    gate("done\n", 5);
}
