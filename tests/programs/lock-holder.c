// Its work is to get stuck on its own mmap lock, until the end of its input.
//
// A child serves one file over FUSE, and never answers a read, so a page that is read ahead stays locked. To map a file
// that was opened for direct I/O, the kernel drops its cached pages, and it waits for that one with the mmap lock held.
#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "pace.h"

enum { SIZE = 4096 };

static void reply(int device, uint64_t request, int error, void *body, size_t length) {
    struct fuse_out_header header = {.len = sizeof header + length, .error = -error, .unique = request};
    struct iovec parts[] = {{&header, sizeof header}, {body, length}};
    CHECK(writev(device, parts, 2) > 0);
}

static void serve_until_read(int device) {
    static uint64_t buffer[FUSE_MIN_READ_BUFFER];
    struct fuse_in_header *request = (void *)buffer;
    struct fuse_init_out version = {.major = FUSE_KERNEL_VERSION, .minor = FUSE_KERNEL_MINOR_VERSION};
    version.max_readahead = SIZE;
    version.flags = FUSE_ASYNC_READ;
    struct fuse_attr_out status = {.attr = {.ino = FUSE_ROOT_ID, .size = SIZE, .mode = S_IFREG | 0400, .nlink = 1}};
    struct fuse_open_out opened = {.open_flags = FOPEN_DIRECT_IO};
    for (;;) {
        CHECK(read(device, buffer, sizeof buffer) > 0);
        switch (request->opcode) {
        case FUSE_READ: return;
        case FUSE_INIT: reply(device, request->unique, 0, &version, sizeof version); break;
        case FUSE_GETATTR: reply(device, request->unique, 0, &status, sizeof status); break;
        case FUSE_OPEN: reply(device, request->unique, 0, &opened, sizeof opened); break;
        default: reply(device, request->unique, ENOSYS, NULL, 0);
        }
    }
}

static int is_blocked_in_mmap(pid_t pid) {
    char path[64];
    long number = -1;
    snprintf(path, sizeof path, "/proc/%d/syscall", pid);
    FILE *file = fopen(path, "r");
    CHECK(file);
    int is_blocked = fscanf(file, "%ld", &number) == 1;
    fclose(file);
    return is_blocked && number == SYS_mmap;
}

// Returns a mount that is attached nowhere, and whose root is the file.
static int mount_file(int device) {
    char number[16];
    snprintf(number, sizeof number, "%d", device);
    const char *options[][2] = {{"fd", number}, {"rootmode", "100000"}, {"user_id", "0"}, {"group_id", "0"}};
    int context = fsopen("fuse", 0);
    CHECK(context >= 0);
    for (int at = 0; at < 4; at++) CHECK(fsconfig(context, FSCONFIG_SET_STRING, options[at][0], options[at][1], 0) == 0);
    CHECK(fsconfig(context, FSCONFIG_CMD_CREATE, NULL, NULL, 0) == 0);
    return fsmount(context, 0, 0);
}

int main(void) {
    int device = open("/dev/fuse", O_RDWR);
    CHECK(device >= 0);
    int mount = mount_file(device);
    CHECK(mount >= 0);
    pid_t parent = getpid();
    if (fork() == 0) {
        serve_until_read(device);
        while (!is_blocked_in_mmap(parent)) usleep(1000);
        gate("done\n", 5);
        return 0;
    }
    // Now the child's end fails the read, and so frees the lock.
    close(device);

    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/self/fd/%d", mount);
    int file = open(path, O_RDONLY);
    CHECK(file >= 0 && fstat(file, &status) == 0);
    gate("ready\n", 6);
    CHECK(posix_fadvise(file, 0, SIZE, POSIX_FADV_WILLNEED) == 0);
    CHECK(mmap(NULL, SIZE, PROT_READ, MAP_PRIVATE, file, 0) != MAP_FAILED);
}
