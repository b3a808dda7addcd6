// Paces a test program, whose main loop is `while (running()) work();`.
//
// PACE_MS is the CPU time to use. With PACE_GATED, the program prints "ready" and waits for a byte before its work,
// then prints "done" and waits for the end of its input.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

// A function that keeps its name and a frame of its own.
#ifdef __clang__
#define FRAME __attribute__((noinline))
#else
#define FRAME __attribute__((noipa))
#endif

// Uses a fraction of a millisecond, without a call.
#define BURN() \
    for (unsigned turn = 0; turn < 1000000; turn++) __asm__ volatile("" : "+r"(turn))

// The bounds of a function in assembly.
#define BEGIN(name) ".text\n.balign 16\n.globl " #name "\n.type " #name ", %function\n" #name ":\n"
#define END(name) ".size " #name ", . - " #name "\n"

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            perror(#condition); \
            _exit(99); \
        } \
    } while (0)

static inline long long cpu_microseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

static inline long long budget_microseconds(void) {
    const char *text = getenv("PACE_MS");
    return (text ? atoll(text) : 1000) * 1000;
}

static inline void gate(const char *line, size_t length) {
    char byte;
    if (getenv("PACE_GATED")) CHECK(write(1, line, length) > 0 && read(0, &byte, 1) >= 0);
}

FRAME __attribute__((unused)) static int running(void) {
    static long long end;
    if (!end) {
        gate("ready\n", 6);
        end = cpu_microseconds(CLOCK_PROCESS_CPUTIME_ID) + budget_microseconds();
    }
    if (cpu_microseconds(CLOCK_PROCESS_CPUTIME_ID) < end) return 1;
    gate("done\n", 5);
    return 0;
}
