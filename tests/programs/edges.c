// Functions that are little but prologue and epilogue.
#include "pace.h"

#ifdef __x86_64__
#define SAVE_REGISTERS() __asm__ volatile("" : : : "rbx", "r12", "r13", "r14", "r15")
#else
#define SAVE_REGISTERS() __asm__ volatile("" : : : "x19", "x20", "x21", "x22", "x23")
#endif

FRAME void third(void) { SAVE_REGISTERS(); }

FRAME void second(void) {
    volatile char locals[40];
    locals[0] = 0;
    third();
    (void)locals[0];
}

FRAME void first(void) {
    SAVE_REGISTERS();
    second();
}

FRAME void spin(void) {
    for (int turn = 0; turn < 20000; turn++) first();
}

int main(void) {
    while (running()) spin();
}
