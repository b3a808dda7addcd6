// fork FIRST SECOND: a child keeps running the first library, after its parent has put the second in its place. A
// thread of the parent, started before that, runs the second.
#include <pthread.h>
#include <sys/wait.h>

#include "plugin.h"

static Function function;
static pthread_barrier_t loaded, worked;
static long long budget;

FRAME void work(void) {
    long long end = cpu_microseconds(CLOCK_THREAD_CPUTIME_ID) + budget;
    while (cpu_microseconds(CLOCK_THREAD_CPUTIME_ID) < end) function();
}

FRAME void *in_thread(void *unused) {
    pthread_barrier_wait(&loaded);
    work();
    pthread_barrier_wait(&worked);
    for (;;) pause();
}

FRAME void in_child(int go) {
    char byte;
    CHECK(read(go, &byte, 1) == 1);
    work();
    _exit(0);
}

int main(int argc, char **argv) {
    int go[2];
    pthread_t thread;
    // While it is sampled, it calls nothing that jumps on to a function which a stripped C library has no name for.
    budget = budget_microseconds() / 2;
    CHECK(pipe(go) == 0 && pthread_barrier_init(&loaded, NULL, 2) == 0 && pthread_barrier_init(&worked, NULL, 2) == 0);
    CHECK(pthread_create(&thread, NULL, in_thread, NULL) == 0);
    function = load(argv[1])[0];
    gate("ready\n", 6);
    if (fork() == 0) in_child(go[0]);
    CHECK(load(argv[2])[0] == function);
    CHECK(write(go[1], "", 1) == 1);
    pthread_barrier_wait(&loaded);
    pthread_barrier_wait(&worked);
    CHECK(wait(NULL) > 0);
    gate("done\n", 5);
}
