// branching DEPTH: works beneath DEPTH frames, each of which is `left` or `right` by chance, so no two stacks are alike.
#include "pace.h"

static void descend(int depth);

FRAME void leaf(void) { BURN(); }

FRAME void left(int depth) {
    descend(depth);
    __asm__ volatile("");
}

FRAME void right(int depth) {
    descend(depth);
    // It differs from `left`, so that the two are not folded into one.
    __asm__ volatile("nop");
}

__attribute__((always_inline)) static inline void descend(int depth) {
    if (depth == 0) {
        for (int round = 0; round < 10; round++) leaf();
    } else if (random() & 1) {
        left(depth - 1);
    } else {
        right(depth - 1);
    }
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    while (running()) descend(atoi(argv[1]));
}
