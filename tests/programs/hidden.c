// Once stripped, only `exported` and `main` have names, and `hidden` lies just past `exported`.
#include "pace.h"

static void hidden(void);

FRAME void exported(void) { hidden(); }

FRAME static void hidden(void) { BURN(); }

int main(void) {
    if (getenv("PRINT_ADDRESS")) return printf("%p", (void *)hidden) < 0;
    while (running()) exported();
}
