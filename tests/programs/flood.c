// flood FILE LIBRARY: maps FILE thousands of times, then loads LIBRARY, waits at a gate, and works in it.
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>

#include "plugin.h"

FRAME void flood(int file) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    // The profiler has a buffer for each CPU, and the library's record must meet the full one.
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
    void *page = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE, file, 0);
    for (int count = 0; count < 2500; count++)
        CHECK(mmap(page, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED, file, 0) == page);
    // Short records fill the room that the long ones left.
    for (int count = 0; count < 100; count++)
        CHECK(mmap(page, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS, -1, 0) == page);
}

int main(int argc, char **argv) {
    gate("waiting\n", 8);
    flood(open(argv[1], O_RDONLY));
    Function function = load(argv[2])[0];
    while (running()) function();
}
