// Stands in for the C library in the programs of the replay corpus, so that a capture bundles nothing but this
// project's code. It has what the hard cases call and no more, and it unmaps the vDSO before `main`.
#include <elf.h>
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "pace.h"

#define TEXT(number) #number
#define NUMBER(macro) TEXT(macro)
#define ASSEMBLY(name, body) __asm__(BEGIN(name) ".cfi_startproc\n" body ".cfi_endproc\n" END(name))
#define INLINED static inline __attribute__((always_inline))

// `sigreturn` has no unwind table, as in musl. On x86_64, `vfork` holds its return address in a register, as in glibc.
#if defined __x86_64__
ASSEMBLY(_start, ".cfi_undefined rip\n mov %rsp, %rdi\n call start_program\n hlt\n");
ASSEMBLY(vfork, "pop %rdi\n .cfi_def_cfa_offset 0\n .cfi_register rip, rdi\n mov $" NUMBER(SYS_vfork) ", %eax\n syscall\n"
                "push %rdi\n .cfi_def_cfa_offset 8\n .cfi_offset rip, -8\n ret\n");
__asm__("nop\n" BEGIN(sigreturn) "mov $" NUMBER(SYS_rt_sigreturn) ", %rax\n syscall\n" END(sigreturn));

INLINED long enter_kernel(long number, long a, long b, long c, long d, long e) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    return number;
}
#elif defined __i386__
ASSEMBLY(_start, ".cfi_undefined eip\n push %esp\n call start_program\n hlt\n");

INLINED long enter_kernel(long number, long a, long b, long c, long d, long e) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(a), "c"(b), "d"(c), "S"(d), "D"(e) : "memory");
    return number;
}
#else
ASSEMBLY(_start, ".cfi_undefined x30\n mov x0, sp\n bl start_program\n brk 0\n");
// The flags are CLONE_VM, CLONE_VFORK and SIGCHLD.
ASSEMBLY(vfork, "mov x0, 0x4111\n mov x1, 0\n mov x8, " NUMBER(SYS_clone) "\n svc 0\n ret\n");
__asm__("nop\n" BEGIN(sigreturn) "mov x8, " NUMBER(SYS_rt_sigreturn) "\n svc 0\n" END(sigreturn));

INLINED long enter_kernel(long number, long a, long b, long c, long d, long e) {
    register long x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c, x3 __asm__("x3") = d;
    register long x4 __asm__("x4") = e, x5 __asm__("x5") = 0, x8 __asm__("x8") = number;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5), "r"(x8) : "memory");
    return x0;
}

void __clear_cache(void *start, void *end) {
    for (char *at = start; at < (char *)end; at += 4)
        __asm__ volatile("dc cvau, %0\n dsb ish\n ic ivau, %0\n dsb ish\n isb" : : "r"(at) : "memory");
}
#endif

static char **environment;
static int last_error;

int *__errno_location(void) { return &last_error; }

INLINED long call(long number, long a, long b, long c, long d) {
    long result = enter_kernel(number, a, b, c, d, 0);
    if (result < 0 && result > -4096) last_error = -result, result = -1;
    return result;
}

long syscall(long number, ...) {
    va_list rest;
    va_start(rest, number);
    long a = va_arg(rest, long), b = va_arg(rest, long), c = va_arg(rest, long);
    va_end(rest);
    return call(number, a, b, c, 0);
}

void _exit(int status) {
    for (;;) call(SYS_exit_group, status, 0, 0, 0);
}

ssize_t read(int file, void *data, size_t size) { return call(SYS_read, file, (long)data, size, 0); }
ssize_t write(int file, const void *data, size_t size) { return call(SYS_write, file, (long)data, size, 0); }
int open(const char *path, int flags, ...) { return call(SYS_openat, -100 /* AT_FDCWD */, (long)path, flags, 0); }
int clock_gettime(clockid_t clock, struct timespec *time) { return call(SYS_clock_gettime, clock, (long)time, 0, 0); }
int madvise(void *start, size_t size, int advice) { return call(SYS_madvise, (long)start, size, advice, 0); }
int execve(const char *path, char *const *arguments, char *const *variables) {
    return call(SYS_execve, (long)path, (long)arguments, (long)variables, 0);
}
pid_t getpid(void) { return call(SYS_getpid, 0, 0, 0, 0); }
FRAME pid_t wait4(pid_t pid, int *status, int flags, struct rusage *usage) {
    return call(SYS_wait4, pid, (long)status, flags, 0);
}
pid_t waitpid(pid_t pid, int *status, int flags) { return wait4(pid, status, flags, NULL); }
void perror(const char *what) {
    while (*what) write(2, what++, 1);
}

#ifndef __i386__
// It is hidden so that its address needs no relocation, which nothing here would apply.
__attribute__((visibility("hidden"))) void sigreturn_code(void) __asm__("sigreturn");

int sigaction(int signal, const struct sigaction *action, struct sigaction *old) {
    enum { SA_RESTORER = 0x04000000 };
    long for_kernel[] = {(long)action->sa_handler, action->sa_flags | SA_RESTORER, (long)sigreturn_code, 0};
    return call(SYS_rt_sigaction, signal, (long)for_kernel, 0, sizeof(long));
}

sighandler_t signal(int signal, sighandler_t handler) {
    return sigaction(signal, &(struct sigaction){.sa_handler = handler}, NULL) ? SIG_ERR : SIG_DFL;
}

int sigaltstack(const stack_t *stack, stack_t *old) { return call(SYS_sigaltstack, (long)stack, 0, 0, 0); }

void *mmap(void *start, size_t size, int protection, int flags, int file, off_t offset) {
    return (void *)enter_kernel(SYS_mmap, (long)start, size, protection, flags, file);
}

void *malloc(size_t size) { return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }
#endif

void *memset(void *to, int byte, size_t size) {
    while (size--) ((volatile char *)to)[size] = byte;
    return to;
}

void *memcpy(void *to, const void *from, size_t size) {
    while (size--) ((volatile char *)to)[size] = ((const char *)from)[size];
    return to;
}

int strcmp(const char *one, const char *other) {
    while (*one && *one == *other) one++, other++;
    return *one - *other;
}

// It knows only the digits 0 to 9, in a hexadecimal number too.
unsigned long long strtoull(const char *text, char **end, int base) {
    unsigned long long value = 0;
    base = 10;
    if (text[0] == '0' && text[1] == 'x') base = 16, text += 2;
    while (*text) value = value * base + (*text++ - '0');
    return value;
}

long long strtoll(const char *text, char **end, int base) { return strtoull(text, end, base); }
long strtol(const char *text, char **end, int base) { return strtoull(text, end, base); }

char *getenv(const char *name) {
    for (char **entry = environment; *entry; entry++) {
        size_t same = 0;
        while (name[same] && name[same] == (*entry)[same]) same++;
        if (!name[same] && (*entry)[same] == '=') return *entry + same + 1;
    }
    return NULL;
}

static void unmap_vdso(void) {
    char **end = environment;
    while (*end) end++;
    long *auxiliary = (long *)(end + 1);
    while (auxiliary[0] != AT_SYSINFO_EHDR) auxiliary += 2;
    // The kernel refuses to unmap only a part of it.
    for (long size = 4096; call(SYS_munmap, auxiliary[1], size, 0, 0) != 0; size += 4096) CHECK(size < 65536);
}

int main(int count, char **arguments);

// glibc too has two frames between `_start` and `main`.
FRAME void call_main(int count, char **arguments) { _exit(main(count, arguments)); }

FRAME void start_program(long *stack) {
    environment = (char **)stack + stack[0] + 2;
    unmap_vdso();
    call_main(stack[0], (char **)stack + 1);
}
