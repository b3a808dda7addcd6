// Starts as musl does on aarch64: the entry point clears the link register and jumps, so no frame says it is the root.
#include "pace.h"

FRAME void leaf(void) { BURN(); }

FRAME void last_stage(void) {
    while (running()) leaf();
    _exit(0);
}

__asm__(BEGIN(_start) "mov x29, #0\n"
                      "mov x30, #0\n"
                      "b last_stage\n" END(_start));
