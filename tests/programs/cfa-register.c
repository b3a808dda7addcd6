// A frame whose CFA is in a register other than the stack and frame pointers, which its callee saves and overwrites.
#include "pace.h"

void in_register(void (*callee)(void));

#ifdef __x86_64__
#define OVERWRITE() __asm__ volatile("xor %%ebx, %%ebx" : : : "rbx")
__asm__(BEGIN(in_register) ".cfi_startproc\n"
        "push %rbx\n .cfi_def_cfa_offset 16\n .cfi_offset rbx, -16\n"
        "mov %rsp, %rbx\n .cfi_def_cfa_register rbx\n"
        "sub $200, %rsp\n and $-64, %rsp\n"
        "call *%rdi\n"
        "mov %rbx, %rsp\n .cfi_def_cfa_register rsp\n"
        "pop %rbx\n .cfi_def_cfa_offset 8\n .cfi_restore rbx\n"
        "ret\n .cfi_endproc\n" END(in_register));
#else
#define OVERWRITE() __asm__ volatile("mov x19, 0" : : : "x19")
__asm__(BEGIN(in_register) ".cfi_startproc\n"
        "stp x19, x30, [sp, -16]!\n .cfi_def_cfa_offset 16\n .cfi_offset x19, -16\n .cfi_offset x30, -8\n"
        "mov x19, sp\n .cfi_def_cfa_register x19\n"
        "sub x9, sp, 200\n and sp, x9, -64\n"
        "blr x0\n"
        "mov sp, x19\n .cfi_def_cfa_register sp\n"
        "ldp x19, x30, [sp], 16\n .cfi_def_cfa_offset 0\n .cfi_restore x19\n .cfi_restore x30\n"
        "ret\n .cfi_endproc\n" END(in_register));
#endif

FRAME void leaf(void) { BURN(); }

FRAME void overwrites(void) {
    OVERWRITE();
    leaf();
}

int main(void) {
    while (running()) in_register(overwrites);
}
