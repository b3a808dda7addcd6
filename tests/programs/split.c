// Spends three quarters of its time in `heavy`. Turns vary in length, so that they cannot keep step with the sampling.
#include "pace.h"

FRAME void leaf(long long microseconds) {
    long long end = cpu_microseconds(CLOCK_THREAD_CPUTIME_ID) + microseconds;
    while (cpu_microseconds(CLOCK_THREAD_CPUTIME_ID) < end)
        for (unsigned turn = 0; turn < 50000; turn++) __asm__ volatile("" : "+r"(turn));
}

FRAME void heavy(long long unit) { leaf(3 * unit); }

FRAME void light(long long unit) { leaf(unit); }

int main(void) {
    while (running()) {
        long long unit = 10000 + rand() % 10000;
        heavy(unit);
        light(unit);
    }
}
