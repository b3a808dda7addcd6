// Has the loader look a function up for each call. On aarch64 its tables leave out what the PLT has pushed.
#include "pace.h"

FRAME void caller(void) {
    for (int turn = 0; turn < 100; turn++) __asm__ volatile("" : : "r"(abs(turn)));
}

int main(int argc, char **argv) {
    if (!getenv("LD_BIND_NOT")) CHECK(setenv("LD_BIND_NOT", "1", 1) == 0 && execv(argv[0], argv) == 0);
    while (running()) caller();
}
