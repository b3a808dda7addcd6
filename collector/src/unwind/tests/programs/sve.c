// Calls through two functions with SVE locals, and prints words in hexadecimal: the instruction pointer, the stack
// pointer, the frame pointer and the link register in a leaf; the three return addresses above it; and its stack.
#include <arm_sve.h>
#include <stdio.h>

#define FRAME __attribute__((noinline))

static volatile unsigned long registers[4], returns[3], stack[4096], words;
static volatile unsigned long *top;

FRAME void leaf(svint32_t *vector) {
    unsigned long ip, sp, fp, link;
    __asm__ volatile("adr %0, .\n mov %1, sp\n mov %2, x29\n mov %3, x30"
                     : "=r"(ip), "=r"(sp), "=r"(fp), "=r"(link)
                     : "r"(vector)
                     : "memory");
    registers[0] = ip;
    registers[1] = sp;
    registers[2] = fp;
    registers[3] = link;
    returns[0] = link;
    for (volatile unsigned long *word = (unsigned long *)sp; word < top; word++) stack[words++] = *word;
}

FRAME void inner(void) {
    svint32_t vector = svdup_s32(1);
    leaf(&vector);
    returns[1] = (unsigned long)__builtin_return_address(0);
}

FRAME void outer(void) {
    volatile svint32_t vector = svdup_s32(2);
    inner();
    (void)vector;
    returns[2] = (unsigned long)__builtin_return_address(0);
}

int main(int argc, char **argv) {
    top = (unsigned long *)argv;
    outer();
    for (int index = 0; index < 4; index++) printf("%lx\n", registers[index]);
    for (int index = 0; index < 3; index++) printf("%lx\n", returns[index]);
    for (unsigned long index = 0; index < words; index++) printf("%lx\n", stack[index]);
}
