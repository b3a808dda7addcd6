// A leaf that keeps its caller's frame pointer at the far end of the red zone, and counts in the register.
#include <alloca.h>

#include "pace.h"

void in_red_zone(void *unused);

__asm__(BEGIN(in_red_zone) ".cfi_startproc\n"
        "mov %rbp, -128(%rsp)\n .cfi_offset rbp, -136\n"
        "mov $1000000, %ebp\n"
        "1: dec %ebp\n jnz 1b\n"
        "mov -128(%rsp), %rbp\n .cfi_restore rbp\n"
        "ret\n .cfi_endproc\n" END(in_red_zone));

FRAME void variable(size_t size) { in_red_zone(alloca(size)); }

int main(void) {
    while (running()) variable(100);
}
