// Two fibers whose stacks are neighbours in the heap.
#include <ucontext.h>

#include "pace.h"

enum { SIZE = 32 << 10, ROUNDS = 16 };

static ucontext_t scheduler, low, high;

FRAME void low_leaf(void) { BURN(); }

FRAME void high_leaf(void) { BURN(); }

FRAME void low_fiber(void) {
    for (;; swapcontext(&low, &high))
        for (int round = 0; round < ROUNDS; round++) low_leaf();
}

FRAME void high_fiber(void) {
    for (;; swapcontext(&high, &scheduler))
        for (int round = 0; round < ROUNDS; round++) high_leaf();
}

static void prepare(ucontext_t *context, char *stack, void (*function)(void)) {
    getcontext(context);
    context->uc_stack = (stack_t){.ss_sp = stack, .ss_size = SIZE};
    makecontext(context, function, 0);
}

int main(void) {
    char *stacks = malloc(2 * SIZE);
    prepare(&low, stacks, low_fiber);
    prepare(&high, stacks + SIZE, high_fiber);
    while (running()) swapcontext(&scheduler, &low);
}
