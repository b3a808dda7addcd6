// Calls a trivial library function so often that its PLT stub gets samples.
#include "pace.h"

FRAME void caller(void) {
    for (int turn = 0; turn < 50000; turn++) {
        int result = abs(turn);
        __asm__ volatile("" : : "r"(result));
    }
}

int main(void) {
    while (running()) caller();
}
