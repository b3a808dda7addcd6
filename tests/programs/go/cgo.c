//go:build cgo

// The C half of the scenarios that cross between the languages.
#include <pthread.h>

#include "_cgo_export.h"

static volatile unsigned long sink;

__attribute__((noipa)) static void c_spin(void) {
    for (int i = 0; i < 3000000; i++) sink += i;
}

// What follows each call keeps it from becoming a jump.
void c_outer(void) {
    c_spin();
    sink++;
}

void c_nothing(void) {}

__attribute__((noipa)) void c_call_back(int depth) {
    calledBack(depth);
    sink++;
}

static void *c_thread(void *unused) {
    for (int i = 0; i < 4; i++) c_call_back(1);
    return unused;
}

void c_start_thread(void) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, c_thread, NULL) == 0) pthread_join(thread, NULL);
}
