// Passes through as many kinds of frame as a short run can.
#define _GNU_SOURCE
#include <alloca.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define APART __attribute__((noinline))

static volatile int sink;
static char alternate_stack[1 << 15];

APART static void touch(volatile char *bytes) { bytes[0] = sink; }

APART static int realigned(int size) {
    _Alignas(64) char aligned[64];
    touch(aligned);
    touch(alloca(size));
    return aligned[0];
}

APART static int recurse(int depth) { return depth ? recurse(depth - 1) + sink++ * depth : realigned(sink + 8); }

static int compare(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

static void inner_handler(int signal) { sink += recurse(signal & 1); }

static void outer_handler(int signal) {
    raise(SIGUSR2);
    sink += signal;
}

static void *thread(void *argument) { return argument; }

// The call is this function's last instruction.
APART __attribute__((noreturn)) static void finish(void) { exit(0); }

int main(void) {
    int numbers[] = {3, 1, 2, 5, 4};
    qsort(numbers, 5, sizeof *numbers, compare);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    char text[32];
    sink += snprintf(text, sizeof text, "%d %s", recurse(3), "frames");

    sigaltstack(&(stack_t){.ss_sp = alternate_stack, .ss_size = sizeof alternate_stack}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = outer_handler}, NULL);
    sigaction(SIGUSR2, &(struct sigaction){.sa_handler = inner_handler, .sa_flags = SA_ONSTACK}, NULL);
    raise(SIGUSR1);

    if (vfork() == 0) _exit(0);
    wait(NULL);
    pthread_t other;
    pthread_create(&other, NULL, thread, NULL);
    pthread_join(other, NULL);
    finish();
}
