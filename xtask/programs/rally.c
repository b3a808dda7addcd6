// rally ROUNDS MICROSECONDS: two processes pass a byte to and fro, and each works that long before it answers.
#include "pace.h"

FRAME void work(long long microseconds) {
    if (microseconds == 0) return;
    long long end = cpu_microseconds(CLOCK_MONOTONIC) + microseconds;
    while (cpu_microseconds(CLOCK_MONOTONIC) < end) {
    }
}

FRAME void play(int from, int to, int rounds, long long microseconds) {
    for (char byte; rounds > 0; rounds--) {
        CHECK(read(from, &byte, 1) == 1);
        work(microseconds);
        CHECK(write(to, &byte, 1) == 1);
    }
}

int main(int argc, char **argv) {
    int there[2], back[2];
    CHECK(argc == 3 && pipe(there) == 0 && pipe(back) == 0 && write(there[1], "", 1) == 1);
    if (fork() == 0) {
        play(there[0], back[1], atoi(argv[1]), atoi(argv[2]));
    } else {
        play(back[0], there[1], atoi(argv[1]), atoi(argv[2]));
    }
}
