// Functions with return probes, as another tool would set them.
//
// Each is entered just once, before the recording, so no sample falls in the probes' own work.
#include <linux/perf_event.h>
#include <pthread.h>
#include <sys/syscall.h>

#include "pace.h"

extern char __executable_start[];
static volatile int is_in_leaf;

FRAME void leaf(void) {
    is_in_leaf = 1;
    while (is_in_leaf) {}
}

FRAME void middle(void) {
    volatile char locals[1000];
    locals[0] = 1;
    leaf();
    is_in_leaf = locals[0];
}

FRAME void outer(void) { middle(); }

FRAME void *pace(void *unused) {
    while (!is_in_leaf) usleep(1000);
    while (running()) usleep(20000);
    _exit(0);
}

static void probe_return(void (*function)(void)) {
    struct perf_event_attr probe = {.size = sizeof probe, .config = 1};
    FILE *type = fopen("/sys/bus/event_source/devices/uprobe/type", "r");
    CHECK(type && fscanf(type, "%u", &probe.type) == 1);
    probe.uprobe_path = (unsigned long)realpath("/proc/self/exe", NULL);
    probe.probe_offset = (char *)function - __executable_start;
    CHECK(syscall(SYS_perf_event_open, &probe, 0, -1, -1, 0) >= 0);
}

int main(void) {
    pthread_t pacer;
    probe_return(outer);
    probe_return(middle);
    probe_return(leaf);
    CHECK(pthread_create(&pacer, NULL, pace, NULL) == 0);
    outer();
}
