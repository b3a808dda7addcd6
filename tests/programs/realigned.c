// A frame of variable size, beneath one that is also realigned: on x86_64, its CFA has to be loaded from the stack.
#include <alloca.h>

#include "pace.h"

FRAME void leaf(void *first, void *second) { BURN(); }

FRAME void variable(size_t size, void *other) { leaf(alloca(size), other); }

FRAME void realigned(size_t size) {
    _Alignas(256) char aligned[256];
    variable(size, aligned);
    leaf(alloca(size), aligned);
}

int main(void) {
    for (size_t size = 16; running(); size = (size + 48) % 4000) realigned(size);
}
