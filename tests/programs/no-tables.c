// Calls back through code that has no unwind tables. `file`: assembly that keeps a frame pointer. `jit`: a copy of it
// in anonymous memory. `bare`: a copy of code that uses the frame pointer for something else.
#include <string.h>
#include <sys/mman.h>

#include "pace.h"

typedef void Trampoline(void (*callee)(void));
// They are hidden so that their addresses need no relocation, which `bare.c` would not apply.
__attribute__((visibility("hidden"))) Trampoline framed, bare;
__attribute__((visibility("hidden"))) extern char code_end[];

#ifdef __x86_64__
__asm__(BEGIN(framed) "push %rbp\n mov %rsp, %rbp\n sub $48, %rsp\n call *%rdi\n leave\n ret\n" END(framed)
        BEGIN(bare) "push %rbp\n mov $12345, %ebp\n call *%rdi\n pop %rbp\n ret\n" END(bare)
        ".globl code_end\ncode_end:\n");
#else
__asm__(BEGIN(framed) "stp x29, x30, [sp, -16]!\n mov x29, sp\n sub sp, sp, 48\n blr x0\n"
        "mov sp, x29\n ldp x29, x30, [sp], 16\n ret\n" END(framed)
        BEGIN(bare) "stp x29, x30, [sp, -16]!\n mov x29, 12345\n blr x0\n ldp x29, x30, [sp], 16\n ret\n" END(bare)
        ".globl code_end\ncode_end:\n");
#endif

FRAME void leaf(void) { BURN(); }

// All the work is done in one call, so that no sample falls in the code without tables itself.
FRAME void callback(void) {
    while (running()) leaf();
}

FRAME void outer(Trampoline *trampoline) { trampoline(callback); }

static Trampoline *copy(Trampoline *code) {
    size_t size = code_end - (char *)code;
    char *page = mmap(NULL, size, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(page, code, size);
    __builtin___clear_cache(page, page + size);
    return (Trampoline *)page;
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    Trampoline *trampoline = strcmp(argv[1], "file") ? copy(strcmp(argv[1], "bare") ? framed : bare) : framed;
    outer(trampoline);
}
