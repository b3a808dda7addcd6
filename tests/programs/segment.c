// A stack that grows by a mapped segment. The unwind rules lead back to the thread's own stack.
#include <sys/mman.h>

#include "pace.h"

enum { SIZE = 256 << 10, GUARD = 64 << 10 };

void on_segment(char *top, void (*body)(void));

#ifdef __x86_64__
__asm__(BEGIN(on_segment) ".cfi_startproc\n push %rbp\n .cfi_def_cfa_offset 16\n .cfi_offset rbp, -16\n mov %rsp, %rbp\n"
        ".cfi_def_cfa_register rbp\n mov %rdi, %rsp\n call *%rsi\n ud2\n .cfi_endproc\n" END(on_segment));
#else
__asm__(BEGIN(on_segment) ".cfi_startproc\n stp x29, x30, [sp, -16]!\n mov x29, sp\n .cfi_def_cfa x29, 16\n"
        ".cfi_offset x29, -16\n .cfi_offset x30, -8\n mov sp, x0\n blr x1\n brk 0\n .cfi_endproc\n" END(on_segment));
#endif

FRAME void leaf(void) { BURN(); }

FRAME void body(void) {
    while (running()) leaf();
    _exit(0);
}

FRAME void outer(char *top) { on_segment(top, body); }

int main(void) {
    char *guarded = mmap(NULL, SIZE + GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *stack = mmap(guarded, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    outer(stack + SIZE);
}
