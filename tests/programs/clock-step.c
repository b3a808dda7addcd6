// Preloaded, it moves one process's wall clock by the seconds that the link at $CLOCK_STEP has as its target. A link
// can be replaced and read in one step each.
#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    if (syscall(SYS_clock_gettime, clock, time) != 0) return -1;
    const char *link = getenv("CLOCK_STEP");
    char seconds[32] = "";
    int earlier_error = errno;
    if (clock == CLOCK_REALTIME && link && readlink(link, seconds, sizeof seconds - 1) > 0) time->tv_sec += atol(seconds);
    errno = earlier_error;
    return 0;
}
