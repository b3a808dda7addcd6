// overlay FIRST SECOND: maps a page of the second library over the middle of the first one's code.
#include <fcntl.h>
#include <sys/mman.h>

#include "plugin.h"

FRAME void cover(char *code, const char *path) {
    Dl_info info;
    CHECK(dladdr(code, &info));
    off_t offset = code - (char *)info.dli_fbase;
    CHECK(mmap(code, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED, open(path, O_RDONLY), offset) == code);
}

int main(int argc, char **argv) {
    Function *functions = load(argv[1]);
    running();
    cover((char *)functions[1], argv[2]);
    for (int turn = 0; running(); turn++) functions[turn % 3]();
}
