// Enters and leaves a handler again and again, from inside a system call.
#include <signal.h>
#include <sys/syscall.h>

#include "pace.h"

FRAME void leaf(void) { BURN(); }

FRAME void handler(int signal) {
    for (int round = 0; round < 8; round++) leaf();
}

FRAME void outer(pid_t pid) { syscall(SYS_tgkill, pid, pid, SIGUSR1); }

int main(void) {
    pid_t pid = getpid();
    signal(SIGUSR1, handler);
    while (running()) outer(pid);
}
