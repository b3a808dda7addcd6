// memfd PROGRAM: runs a copy of PROGRAM that has no path.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>

#include "pace.h"

int main(int argc, char **argv) {
    int copy = memfd_create("copy", MFD_CLOEXEC);
    CHECK(sendfile(copy, open(argv[1], O_RDONLY), NULL, 1 << 30) > 0);
    CHECK(fexecve(copy, argv + 1, environ) == 0);
}
