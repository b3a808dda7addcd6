// Two large buffers whose pages are never touched, so that the stack has holes.
#include "pace.h"

FRAME void leaf(void) { BURN(); }

FRAME void inner_buffer(void) {
    char buffer[256 << 10];
    leaf();
    __asm__ volatile("" : : "r"(buffer));
}

FRAME void outer_buffer(void) {
    char buffer[256 << 10];
    inner_buffer();
    __asm__ volatile("" : : "r"(buffer));
}

int main(void) {
    while (running()) outer_buffer();
}
