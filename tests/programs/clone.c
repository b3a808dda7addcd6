// Starts threads that end at once. glibc's unwind tables stop short of the system call in clone.
#include <pthread.h>

#include "pace.h"

FRAME void *nothing(void *unused) { return NULL; }

FRAME void spawn(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, nothing, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

int main(void) {
    while (running()) spawn();
}
