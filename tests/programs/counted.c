// Does things a known number of times: 10,000 calls from two callers, 5,000 fresh pages, 300 sleeps and 700 system calls.
#include <sys/mman.h>
#include <sys/syscall.h>

#include "pace.h"

enum { PAGES = 5000 };

FRAME void callee(void) { __asm__ volatile(""); }

FRAME void often(void) {
    for (int call = 0; call < 7000; call++) callee();
}

FRAME void seldom(void) {
    for (int call = 0; call < 3000; call++) callee();
}

FRAME void toucher(volatile char *pages, long page) {
    for (long at = 0; at < PAGES * page; at += page) pages[at] = 1;
}

// Each sleep is long enough to leave the CPU, even under an emulator.
FRAME void napper(void) {
    for (int nap = 0; nap < 300; nap++) usleep(1000);
}

FRAME void asker(void) {
    for (int call = 0; call < 700; call++) syscall(SYS_getppid);
}

int main(void) {
    long page = sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, PAGES * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    madvise(pages, PAGES * page, MADV_NOHUGEPAGE);
    gate("ready\n", 6);
    often(), seldom(), toucher(pages, page), napper(), asker();
    gate("done\n", 5);
}
