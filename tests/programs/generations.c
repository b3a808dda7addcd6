// Has three generations of descendants, each process three children in turn, and calls `probed` after each child's end.
#include <sys/wait.h>

#include "pace.h"

FRAME void probed(void) { __asm__ volatile(""); }

static unsigned code(void) { return *(volatile unsigned *)probed; }

int main(void) {
    unsigned unprobed = code();
    gate("ready\n", 6);
    int generation = 0;
    for (int children = 0; children < 3 && generation < 3;) {
        if (fork() == 0) {
            generation++;
            children = 0;
            continue;
        }
        int status;
        CHECK(wait(&status) > 0 && status == 0);
        children++;
        // A breakpoint that went with the child is back within a moment.
        for (int pause = 0; pause < 10000 && code() == unprobed; pause++) usleep(1000);
        probed();
    }
    if (generation == 0) gate("done\n", 5);
}
