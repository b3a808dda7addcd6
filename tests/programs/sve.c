// Functions with SVE vectors among their locals, whose frames grow with the processor's vector length.
#include <arm_sve.h>

#include "pace.h"

FRAME void leaf(svint32_t *vector) { BURN(); }

FRAME void inner(void) {
    svint32_t vector = svdup_s32(1);
    leaf(&vector);
}

FRAME void outer(void) {
    volatile svint32_t vector = svdup_s32(2);
    inner();
    (void)vector;
}

int main(void) {
    while (running()) outer();
}
