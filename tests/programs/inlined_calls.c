// Calls functions that the compiler inlines, copies, splits or clones. Each comment gives the number of calls.
#include "pace.h"

volatile int sink, zero;
_Atomic int counter;

// 1,010, of which 10 go through a pointer.
void mostly(int i) {
    sink = i;
}
void (*volatile pointer)(int) = mostly;

// 1,000, in a loop that is unrolled. It has no symbol.
static inline void unrolled(int i) {
    sink = i + 1;
}

// 200, of which two at a time begin at the same instruction.
static inline int doubled(int i) {
    return 2 * i;
}

// 200. Its rare part is split off and inlined again, and one call of it is copied.
static inline void rejoined(int i) {
    if (i % 10) return;
    sink = i, sink = i * 3, sink = i + 5, sink = 7 * i, sink = i * i, sink = i, sink = i * 3, sink = i + 5;
    sink = 7 * i, sink = i * i, sink = i, sink = i * 3, sink = i + 5, sink = 7 * i, sink = i * i;
}

__attribute__((noipa)) void opaque(int i) {
    sink = i;
}

// 110, of which 10 go through a pointer. Its rare part stays a function of its own.
void split(int i) {
    if (__builtin_expect(i % 10, 1)) return;
    opaque(i), opaque(i + 1), opaque(i + 2), opaque(i + 3), opaque(i + 4), opaque(i + 5), opaque(i + 6);
    opaque(i + 7), opaque(i + 8), opaque(i + 9), opaque(i + 10), opaque(i + 11), opaque(i + 12), opaque(i + 13);
}
void (*volatile to_split)(int) = split;

// 50, of a clone that has lost its parameter.
__attribute__((noinline)) static void cloned(int unused) {
    sink = 1;
}

// 40. All of its statements are on the line and column of its name.
#define DEFINE(name)                 \
    static inline void name(int i) { \
        sink = i;                    \
        sink = i + 2;                \
    }
DEFINE(from_macro)

// 21, with several levels inlined into itself.
static int recursive(int n) {
    if (n < 1) return sink;
    return recursive(n - 1) / (zero + 1);
}

// 30, and one more that on x86_64 begins with a `lock` prefix, which the kernel cannot probe.
static inline void locked(int is_atomic) {
    if (is_atomic) counter++;
    else sink = 2;
}

__attribute__((noipa)) void lock_once(void) {
    locked(1);
}

__attribute__((noipa)) void work(void) {
    for (int i = 0; i < 1000; i++) mostly(i);
    for (int i = 0; i < 10; i++) pointer(i), to_split(i);
#pragma GCC unroll 8
    for (int i = 0; i < 1000; i++) unrolled(i);
    for (int i = 0; i < 100; i++) {
        int a = sink, b = sink;
        sink = doubled(a) ^ doubled(b);
    }
    for (int i = 0; i < 100; i++) {
        rejoined(i), rejoined(i + zero);
        if (i % 10 == 0) opaque(i);
    }
    for (int i = 0; i < 100; i++) split(i);
    for (int i = 0; i < 50; i++) cloned(i);
    for (int i = 0; i < 40; i++) from_macro(i);
    for (int i = 0; i < 30; i++) locked(0);
    lock_once();
    sink = recursive(20 + zero);
}

int main(void) {
    gate("ready\n", 6);
    work();
    gate("done\n", 5);
}
