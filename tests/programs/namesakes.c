// Two static functions named `work`, in the files that the recipe makes of this one.
#include "pace.h"

FRAME static void work(void) { BURN(); }

void first(void), second(void);
void CALLER(void) { work(); }

#ifdef WITH_MAIN
int main(void) {
    while (running()) first(), second();
}
#endif
