// spawner COUNT PROGRAM: runs PROGRAM so many times, one after another, and prints their CPU time in microseconds.
#include <sys/resource.h>
#include <sys/wait.h>

#include "pace.h"

int main(int argc, char **argv) {
    gate("ready\n", 6);
    for (int count = atoi(argv[1]); count > 0; count--) {
        int status;
        if (fork() == 0) CHECK(unsetenv("PACE_GATED") == 0 && execv(argv[2], argv + 2) == 0);
        CHECK(wait(&status) > 0 && status == 0);
    }
    struct rusage usage;
    getrusage(RUSAGE_CHILDREN, &usage);
    struct timeval user = usage.ru_utime, system = usage.ru_stime;
    fprintf(stderr, "%lld", (user.tv_sec + system.tv_sec) * 1000000LL + user.tv_usec + system.tv_usec);
    gate("done\n", 5);
}
