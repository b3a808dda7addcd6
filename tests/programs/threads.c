// threads IDLE: starts IDLE threads that sleep and the thread `early`. Once at work, it starts the thread `late` too.
#include <pthread.h>

#include "pace.h"

static pthread_barrier_t start;
static volatile int stop;

FRAME void leaf(void) { BURN(); }

FRAME void *early(void *unused) {
    pthread_barrier_wait(&start);
    while (!stop) leaf();
    return NULL;
}

FRAME void *late(void *unused) {
    pthread_setname_np(pthread_self(), "late");
    while (!stop) leaf();
    return NULL;
}

FRAME void *idle(void *unused) {
    for (;;) pause();
}

FRAME pthread_t spawn(void *(*function)(void *)) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 256 << 10);
    CHECK(pthread_create(&thread, &attributes, function, NULL) == 0);
    return thread;
}

int main(int argc, char **argv) {
    for (int count = argc > 1 ? atoi(argv[1]) : 0; count > 0; count--) spawn(idle);
    pthread_barrier_init(&start, NULL, 2);
    pthread_setname_np(spawn(early), "early");
    long long budget = budget_microseconds();
    running();
    long long end = cpu_microseconds(CLOCK_PROCESS_CPUTIME_ID) + budget;
    pthread_barrier_wait(&start);
    spawn(late);
    while (cpu_microseconds(CLOCK_PROCESS_CPUTIME_ID) < end) leaf();
    stop = 1;
    running();
}
