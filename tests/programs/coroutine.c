// A coroutine as libraries make them: a mapped stack, entered by assembly that marks itself as the root.
#include <sys/mman.h>

#include "pace.h"

enum { SIZE = 256 << 10 };

void enter(char *top, void (*body)(void));

#ifdef __x86_64__
__asm__(BEGIN(enter) ".cfi_startproc\n .cfi_undefined rip\n mov %rdi, %rsp\n call *%rsi\n ud2\n .cfi_endproc\n" END(enter));
#else
__asm__(BEGIN(enter) ".cfi_startproc\n .cfi_undefined x30\n mov sp, x0\n blr x1\n brk 0\n .cfi_endproc\n" END(enter));
#endif

FRAME void leaf(void) { BURN(); }

FRAME void body(void) {
    while (running()) leaf();
    _exit(0);
}

int main(void) {
    char *stack = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    enter(stack + SIZE, body);
}
