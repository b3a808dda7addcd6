// Runs a function of plugin.c straight from an archive. Its arguments are a plain copy of the library, which tells
// where the function is, then the archive and the offset of the library in it.
#include <fcntl.h>
#include <sys/mman.h>

#include "plugin.h"

int main(int argc, char **argv) {
    Dl_info found;
    char *function = (char *)load(argv[1])[0];
    CHECK(dladdr(function, &found));
    off_t offset = atol(argv[3]) + (function - (char *)found.dli_fbase);
    void *code = mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, open(argv[2], O_RDONLY), offset);
    CHECK(code != MAP_FAILED);
    while (running()) ((Function)code)();
}
