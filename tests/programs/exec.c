// exec main|thread PROGRAM: works, then has its main thread or another one become PROGRAM.
#include <pthread.h>
#include <string.h>

#include "pace.h"

FRAME void before_exec(void) { BURN(); }

FRAME void *replace(void *arguments) {
    long long end = cpu_microseconds(CLOCK_THREAD_CPUTIME_ID) + budget_microseconds();
    while (cpu_microseconds(CLOCK_THREAD_CPUTIME_ID) < end) before_exec();
    CHECK(execv(*(char **)arguments, arguments) == 0);
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t thread;
    gate("waiting\n", 8);
    if (!strcmp(argv[1], "main")) replace(argv + 2);
    CHECK(pthread_create(&thread, NULL, replace, argv + 2) == 0);
    pause();
}
