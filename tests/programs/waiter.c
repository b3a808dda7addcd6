// By the wall clock, computes for one part, sleeps for two and waits on a lock for one, ten times over.
// The thread `holder` has the lock, and sleeps from before the work until the end.
#include <errno.h>
#include <pthread.h>

#include "pace.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t held;
static long long deadline;

static struct timespec after(int parts) {
    deadline += parts * budget_microseconds() / 40;
    return (struct timespec){deadline / 1000000, deadline % 1000000 * 1000};
}

FRAME void compute(void) {
    after(1);
    while (cpu_microseconds(CLOCK_MONOTONIC) < deadline)
        for (unsigned turn = 0; turn < 20000; turn++) __asm__ volatile("" : "+r"(turn));
}

FRAME void doze(void) {
    struct timespec until = after(2);
    CHECK(clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == 0);
}

FRAME void contend(void) {
    struct timespec until = after(1);
    CHECK(pthread_mutex_clocklock(&lock, CLOCK_MONOTONIC, &until) == ETIMEDOUT);
}

// Its frame is found through the frame pointer, which no function below it saves.
FRAME void hibernate(int size) {
    char buffer[size];
    __asm__ volatile("" : : "r"(buffer) : "memory");
    for (;;) pause();
}

FRAME void *holder(void *unused) {
    pthread_setname_np(pthread_self(), "holder");
    pthread_mutex_lock(&lock);
    pthread_barrier_wait(&held);
    hibernate(40000);
    return NULL;
}

int main(void) {
    pthread_t thread;
    pthread_barrier_init(&held, NULL, 2);
    CHECK(pthread_create(&thread, NULL, holder, NULL) == 0);
    pthread_barrier_wait(&held);
    gate("ready\n", 6);
    deadline = cpu_microseconds(CLOCK_MONOTONIC);
    for (int round = 0; round < 10; round++) compute(), doze(), contend();
    gate("done\n", 5);
}
