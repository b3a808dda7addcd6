// Works with a secret on its stack and in a register.
#include "pace.h"

FRAME void leaf(unsigned long key) {
    for (unsigned turn = 0; turn < 1000000; turn++) __asm__ volatile("" : "+r"(turn), "+r"(key));
}

int main(void) {
    char secret[] = "correct horse battery staple, 4111 1111 1111 1111";
    while (running()) {
        __asm__ volatile("" : : "r"(secret) : "memory");
        leaf(*(volatile unsigned long *)secret);
    }
}
