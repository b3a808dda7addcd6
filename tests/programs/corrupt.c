// Overwrites a frame record: its return address with the number given, or with no argument so that it calls itself.
#include <alloca.h>

#include "pace.h"

FRAME void leaf(void *unused) { BURN(); }

FRAME void *here(void) { return __builtin_return_address(0); }

FRAME void victim(const char *address, size_t size) {
    void *data = alloca(size);
    void *volatile *record = __builtin_frame_address(0);
    record[0] = (void *)record;
    record[1] = address ? (void *)strtoull(address, NULL, 0) : here();
    while (running()) leaf(data);
    _exit(0);
}

int main(int argc, char **argv) { victim(argv[1], 64); }
