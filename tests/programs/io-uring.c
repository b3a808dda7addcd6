// Sleeps while the kernel's polling thread for an io_uring spins on its behalf.
#include <linux/io_uring.h>
#include <sys/syscall.h>

#include "pace.h"

int main(void) {
    struct io_uring_params parameters = {.flags = IORING_SETUP_SQPOLL, .sq_thread_idle = 60000};
    running();
    int ring = syscall(SYS_io_uring_setup, 4, &parameters);
    CHECK(ring >= 0);
    do {
        CHECK(syscall(SYS_io_uring_enter, ring, 0, 0, IORING_ENTER_SQ_WAKEUP, NULL, 0) >= 0);
        usleep(50000);
    } while (running());
}
