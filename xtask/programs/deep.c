// `deep FRAMES` spins under that many frames of 256 bytes, and prints how long interrupts kept it from running.
//
// That measures what sampling adds to a program far more finely than a difference of two CPU times does.
#include "pace.h"

// No turn of the loop is this slow by itself; and a longer gap than the second is another task's time slice.
enum { SHORTEST_GAP_NS = 500, LONGEST_GAP_NS = 500000 };

static long long interrupted;

static inline long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

FRAME static void spin(void) {
    long long last = now();
    for (int turn = 0; turn < 200000; turn++) {
        long long time = now(), gap = time - last;
        if (gap > SHORTEST_GAP_NS && gap < LONGEST_GAP_NS) interrupted += gap;
        last = time;
    }
}

FRAME static void descend(int frames) {
    volatile char room[240];
    room[0] = 0;
    if (frames > 1) descend(frames - 1);
    else while (running()) spin();
    room[1] = room[0];
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    descend(atoi(arguments[1]));
    printf("interrupted for %lld ns\n", interrupted);
}
