// Hand-written assembly whose frames are found through unusual registers. `scratch`: its table keeps the CFA in %rax
// across a call to a helper, as OpenSSL's does. `kernel`: it has no table, and keeps the stack pointer in %rbx while it
// works on a realigned stack, as OpenBLAS's does.
#include <string.h>

#include "pace.h"

void scratch(void), kernel(void);

#define SPIN "mov $1000000, %ecx\n 1: imul %rcx, %rdx\n dec %ecx\n jnz 1b\n"

__asm__(BEGIN(helper) ".cfi_startproc\n" SPIN "ret\n .cfi_endproc\n" END(helper)
        BEGIN(scratch) ".cfi_startproc\n mov %rsp, %rax\n .cfi_def_cfa_register rax\n sub $128, %rsp\n and $-128, %rsp\n"
        "call helper\n mov %rax, %rsp\n .cfi_def_cfa_register rsp\n ret\n .cfi_endproc\n" END(scratch)
        BEGIN(kernel) "push %rbx\n push %rbp\n mov %rsp, %rbx\n sub $128, %rsp\n and $-4096, %rsp\n xor %ebp, %ebp\n"
        SPIN "mov %rbx, %rsp\n pop %rbp\n pop %rbx\n ret\n" END(kernel));

FRAME void outer(void (*work)(void)) { work(); }

int main(int argc, char **argv) {
    CHECK(argc == 2);
    void (*work)(void) = strcmp(argv[1], "kernel") ? scratch : kernel;
    while (running()) outer(work);
}
