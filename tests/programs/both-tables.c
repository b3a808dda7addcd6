// Compiled twice, so that .eh_frame covers `middle` and only .debug_frame covers the rest.
#include "pace.h"

void leaf(void), middle(void);

#ifdef MIDDLE
FRAME void middle(void) { leaf(); }
#else
FRAME void leaf(void) { BURN(); }

FRAME void outer(void) { middle(); }

int main(void) {
    while (running()) outer();
}
#endif
