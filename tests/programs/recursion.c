// recursion DEPTH BYTES: works beneath DEPTH frames that each hold BYTES of data.
#include <alloca.h>
#include <string.h>

#include "pace.h"

FRAME void leaf(void) { BURN(); }

FRAME void descend(int depth, size_t bytes) {
    char *data = memset(alloca(bytes), 1, bytes);
    if (depth > 1) {
        descend(depth - 1, bytes);
    } else {
        while (running()) leaf();
    }
    __asm__ volatile("" : : "r"(data) : "memory");
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    descend(atoi(argv[1]), atoi(argv[2]));
}
