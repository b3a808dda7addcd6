// A JIT for x86_64 that puts `first` and then `second` at one address, and lists them as its argument says.
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

// push rbp; mov rbp, rsp; 1: dec rdi; jnz 1b; pop rbp; ret
static const unsigned char CODE[] = {0x55, 0x48, 0x89, 0xe5, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x5d, 0xc3};
static void (*code)(long);
static int list, is_dump;

static uint64_t nanoseconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static void put(const void *bytes, size_t len) {
    if (write(list, bytes, len) != (ssize_t)len) abort();
}

static void compile(const char *name) {
    uint64_t at = (uint64_t)memcpy(code, CODE, sizeof CODE), size = 56 + strlen(name) + 1 + sizeof CODE;
    if (is_dump) {
        put((uint64_t[]){size << 32, nanoseconds(CLOCK_MONOTONIC), getpid(), at, at, sizeof CODE, 0}, 56);
        put(name, strlen(name) + 1);
        put(CODE, sizeof CODE);
    } else {
        dprintf(list, "%lx %zx %s\n", at, sizeof CODE, name);
    }
}

static inline __attribute__((always_inline)) void run(void) {
    uint64_t end = nanoseconds(CLOCK_THREAD_CPUTIME_ID) + atol(getenv("PACE_MS")) * 1000000;
    while (nanoseconds(CLOCK_THREAD_CPUTIME_ID) < end) code(1000000);
}

__attribute__((noipa)) void run_first(void) { run(); }
__attribute__((noipa)) void run_second(void) { run(); }

int main(int count, char **arguments) {
    char path[64];
    is_dump = !strcmp(arguments[1], "dump");
    sprintf(path, is_dump ? "jit-%d.dump" : "/tmp/perf-%d.map", getpid());
    list = open(strcmp(arguments[1], "none") ? path : "/dev/null", O_CREAT | O_TRUNC | O_RDWR, 0600);
    if (is_dump) {
        put((uint64_t[]){1ull << 32 | 0x4a695444, 62ull << 32 | 40, 0, 0, 0}, 40);
        mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, list, 0);
    }
    code = mmap((void *)0x70000000, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    printf("%d\n", getpid());
    compile("first");
    run_first();
    compile("second");
    run_second();
}
