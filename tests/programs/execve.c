// Stays in the part of execve before the address space is replaced: its arguments turn out to be too long.
#include <errno.h>
#include <string.h>

#include "pace.h"

static char argument[1 << 18];

FRAME void attempt(char **arguments) { execve("/proc/self/exe", arguments, NULL); }

int main(int argc, char **argv) {
    memset(argument, 'x', sizeof argument - 1);
    char *arguments[] = {argv[0], argument, argument + sizeof argument - 100000, NULL};
    while (running()) {
        attempt(arguments);
        CHECK(errno == E2BIG);
    }
}
