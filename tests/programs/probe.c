// Spends its time in the loop that touches each page of a new frame. There the CFA is reckoned from a register that
// points below the stack pointer.
#include "pace.h"

FRAME void probing(void) {
    char buffer[60000];
    __asm__ volatile("" : : "r"(buffer) : "memory");
}

FRAME void outer(void) {
    for (int turn = 0; turn < 20000; turn++) probing();
}

int main(void) {
    while (running()) outer();
}
