// `lifecycle LIBRARY` works, forks a child that works and then runs this program anew, which loads LIBRARY and works
// in it. Once the child has ended, it works again and exits with 7.
#include <sys/wait.h>

#include "plugin.h"

FRAME static void burn(void) { BURN(); }

#define PHASE(name, work) \
    FRAME static void name(void) { \
        long long end = cpu_microseconds(CLOCK_THREAD_CPUTIME_ID) + budget_microseconds(); \
        while (cpu_microseconds(CLOCK_THREAD_CPUTIME_ID) < end) work(); \
    }

static Function *functions;

PHASE(before_fork, burn)
PHASE(after_fork, burn)
PHASE(after_exec, burn)
PHASE(after_load, functions[0])
PHASE(after_wait, burn)

int main(int count, char **arguments) {
    if (count == 3) {
        after_exec();
        functions = load(arguments[1]);
        after_load();
        return 0;
    }
    before_fork();
    if (fork() == 0) {
        after_fork();
        CHECK(execl(arguments[0], arguments[0], arguments[1], "again", NULL) == 0);
    }
    CHECK(wait(NULL) > 0);
    after_wait();
    return 7;
}
