// Touches pages, discards them, and touches them again.
#include <sys/mman.h>

#include "pace.h"

enum { SIZE = 1 << 20 };

FRAME void toucher(volatile char *pages) {
    for (int at = 0; at < SIZE; at += 4096) pages[at] = 1;
}

int main(void) {
    char *pages = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    while (running()) {
        toucher(pages);
        CHECK(madvise(pages, SIZE, MADV_DONTNEED) == 0);
    }
}
