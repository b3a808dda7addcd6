// One real function, with two calls inlined into it. A test finds the lines by the comments on them.
#include "pace.h"

#define INLINED static inline __attribute__((always_inline))

INLINED void innermost(void) {
    BURN();  // in innermost
}

INLINED void inner(void) {
    innermost();  // in inner
}

FRAME void real(void) {
    inner();  // in real
}

int main(void) {
    while (running()) real();  // in main
}
