// The main thread exits and leaves the work to another: before the gate, or with any argument after it.
#include <pthread.h>
#include <sys/syscall.h>

#include "pace.h"

static pthread_t leader;

FRAME void leaf(void) { BURN(); }

FRAME void *worker(void *unused) {
    CHECK(pthread_join(leader, NULL) == 0);
    while (running()) leaf();
    _exit(0);
}

int main(int argc, char **argv) {
    pthread_t thread;
    leader = pthread_self();
    if (argc > 1) running();
    CHECK(pthread_create(&thread, NULL, worker, NULL) == 0);
    syscall(SYS_exit, 0);
}
