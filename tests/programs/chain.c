// Three plain calls. Built in many ways, to try each compiler's and linker's layout.
#include "pace.h"

FRAME void leaf(void) { BURN(); }

FRAME void middle(void) {
    volatile char locals[200];
    locals[0] = 0;
    leaf();
    (void)locals[0];
}

FRAME void outer(void) { middle(); }

int main(void) {
    while (running()) outer();
}
