// A frame whose CFA is the stack pointer plus a size that a register points at. The size lies on the stack, or with
// the argument `constant` in read-only data, or with `heap` where a profiler cannot see it.
#include <string.h>

#include "pace.h"

void by_expression(const long *size, void (*callee)(void));

// Each escape is DW_CFA_def_cfa_expression: DW_OP_breg(sp) 0, DW_OP_breg(pointer) 0, DW_OP_deref, DW_OP_plus.
#ifdef __x86_64__
__asm__(BEGIN(by_expression) ".cfi_startproc\n"
        "push %rbx\n .cfi_def_cfa_offset 16\n .cfi_offset rbx, -16\n"
        "mov %rdi, %rbx\n .cfi_escape 0x0f, 6, 0x77, 0, 0x73, 0, 0x06, 0x22\n"
        "call *%rsi\n"
        "pop %rbx\n .cfi_def_cfa rsp, 8\n .cfi_restore rbx\n"
        "ret\n .cfi_endproc\n" END(by_expression));
#else
__asm__(BEGIN(by_expression) ".cfi_startproc\n"
        "stp x19, x30, [sp, -16]!\n .cfi_def_cfa_offset 16\n .cfi_offset x19, -16\n .cfi_offset x30, -8\n"
        "mov x19, x0\n .cfi_escape 0x0f, 6, 0x8f, 0, 0x83, 0, 0x06, 0x22\n"
        "blr x1\n"
        "ldp x19, x30, [sp], 16\n .cfi_def_cfa sp, 0\n .cfi_restore x19\n .cfi_restore x30\n"
        "ret\n .cfi_endproc\n" END(by_expression));
#endif

FRAME void leaf(void) { BURN(); }

int main(int argc, char **argv) {
    static const long constant = 16;
    long local = constant;
    const long *size = &local;
    if (argc > 1) size = strcmp(argv[1], "heap") ? &constant : memcpy(malloc(sizeof local), &local, sizeof local);
    while (running()) by_expression(size, leaf);
}
