// Spends its time in the kernel, which fills a buffer with zeros.
#include <fcntl.h>

#include "pace.h"

static char buffer[1 << 20];

FRAME void reader(int zeros) { CHECK(read(zeros, buffer, sizeof buffer) > 0); }

int main(void) {
    int zeros = open("/dev/zero", O_RDONLY);
    while (running()) reader(zeros);
}
