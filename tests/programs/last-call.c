// The return address in `ends_in_call` is the first instruction of `neighbour`.
#include "pace.h"

FRAME void leaf(void) { BURN(); }

FRAME _Noreturn void never_returns(void) {
    while (running()) leaf();
    _exit(0);
}

FRAME _Noreturn void ends_in_call(void) { never_returns(); }

FRAME void neighbour(void) {}

int main(void) { ends_in_call(); }
