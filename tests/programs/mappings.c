// mappings COUNT: works with COUNT executable mappings that cannot merge.
#include <fcntl.h>
#include <sys/mman.h>

#include "pace.h"

FRAME void leaf(void) { BURN(); }

int main(int argc, char **argv) {
    int file = open(argv[0], O_RDONLY);
    for (int count = atoi(argv[1]); count > 0; count--)
        CHECK(mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0) != MAP_FAILED);
    while (running()) leaf();
}
