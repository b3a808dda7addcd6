// `crowd THREADS ROUNDS` does a fixed amount of work on each of that many threads.
#include <pthread.h>

#include "pace.h"

FRAME static void *work(void *rounds) {
    for (long round = 0; round < (long)rounds; round++) BURN();
    return NULL;
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    int length = atoi(arguments[1]);
    pthread_t threads[length];
    for (int at = 0; at < length; at++) CHECK(!pthread_create(&threads[at], NULL, work, (void *)atol(arguments[2])));
    for (int at = 0; at < length; at++) CHECK(!pthread_join(threads[at], NULL));
}
