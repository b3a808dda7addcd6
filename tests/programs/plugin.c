// A library with three functions on pages of their own. Builds differ only in the names, which -DLOW and so on give.
#include "pace.h"

#define ON_OWN_PAGE FRAME __attribute__((aligned(65536)))

ON_OWN_PAGE static void LOW(void) { BURN(); }

ON_OWN_PAGE static void MIDDLE(void) { BURN(); }

ON_OWN_PAGE static void HIGH(void) { BURN(); }

void (*const functions[])(void) = {LOW, MIDDLE, HIGH};
