// Works at each of twenty depths in turn, so that short copies of its stack overlap.
#include "pace.h"

FRAME void landing(void) { BURN(); }

FRAME void bottom(void) { BURN(); }

FRAME void step(int depth) {
    volatile char locals[500];
    locals[0] = 0;
    landing();
    if (depth < 20) {
        step(depth + 1);
    } else {
        for (int turn = 0; turn < 5; turn++) bottom();
    }
    (void)locals[0];
}

int main(void) {
    while (running()) step(1);
}
