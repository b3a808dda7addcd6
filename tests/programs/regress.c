// Uses as many milliseconds of CPU time in `parse`, `check` and `render` as its three arguments say.
// It goes by its own CPU time, so a busy machine makes no function dearer.
#include "pace.h"

#define STAGE(name) \
    FRAME void name(const char *milliseconds) { \
        long long end = cpu_microseconds(CLOCK_PROCESS_CPUTIME_ID) + 1000 * atoll(milliseconds); \
        while (cpu_microseconds(CLOCK_PROCESS_CPUTIME_ID) < end) BURN(); \
    }

STAGE(parse)
STAGE(check)
STAGE(render)

int main(int count, char **arguments) {
    CHECK(count == 4);
    parse(arguments[1]);
    check(arguments[2]);
    render(arguments[3]);
}
