// Works in a signal handler: on the same stack or with -DALTERNATE on another, and with -DNESTED inside a second one.
// Each signal strikes the first instruction of `trap`, where the address less one belongs to something else.
#include <signal.h>

#include "pace.h"

FRAME void leaf(void) { BURN(); }

FRAME void trap(void) { __builtin_trap(); }

FRAME void handler(int signal) {
    while (running()) leaf();
    _exit(0);
}

static void install(void (*function)(int)) {
    struct sigaction action = {.sa_handler = function, .sa_flags = SA_NODEFER | SA_ONSTACK};
    CHECK(sigaction(SIGILL, &action, NULL) == 0 && sigaction(SIGTRAP, &action, NULL) == 0);
}

FRAME void first_handler(int signal) {
    install(handler);
    trap();
}

FRAME void outer(void) { trap(); }

int main(void) {
#ifdef ALTERNATE
    stack_t stack = {.ss_sp = malloc(1 << 17), .ss_size = 1 << 17};
    CHECK(sigaltstack(&stack, NULL) == 0);
#endif
#ifdef NESTED
    install(first_handler);
#else
    install(handler);
#endif
    outer();
}
