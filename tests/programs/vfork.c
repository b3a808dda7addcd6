// On x86_64, vfork holds its return address in a register, since the child runs on the parent's stack.
#include <sys/wait.h>

#include "pace.h"

FRAME void spawn(void) {
    pid_t child = vfork();
    if (child == 0) _exit(0);
    CHECK(waitpid(child, NULL, 0) == child);
}

int main(void) {
    while (running()) spawn();
}
