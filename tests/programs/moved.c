// moved WHAT WHEN LIBRARY: puts anonymous memory in the place of code, "before" or "during" its work.
//
// WHAT is "program" for a copy of its own code, "library" for a copy of the library's with other code in the middle,
// or "closed" for other code where the library's was.
#include <string.h>
#include <sys/mman.h>

#include "plugin.h"

enum { ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS, ANY_USE = PROT_READ | PROT_WRITE | PROT_EXEC };

extern char __executable_start[], __etext[];

// It runs at any address.
FRAME void other(void) { BURN(); }

// Perf reports only the last of these calls.
FRAME void move_in_one_step(char *start, size_t size) {
    char *copy = mmap(NULL, size, ANY_USE, ANONYMOUS, -1, 0);
    CHECK(copy != MAP_FAILED);
    memcpy(copy, start, size);
    CHECK(mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) == start);
    CHECK(mprotect(start, size, PROT_READ | PROT_EXEC) == 0);
}

// Perf also reports the memory while it is still blank.
FRAME void replace(char *start, const void *code, size_t size) {
    char *kept = malloc(size);
    CHECK(kept);
    memcpy(kept, code, size);
    CHECK(mmap(start, size, ANY_USE, ANONYMOUS | MAP_FIXED, -1, 0) == start);
    memcpy(start, kept, size);
    __builtin___clear_cache(start, start + size);
    CHECK(mprotect(start, size, PROT_READ | PROT_EXEC) == 0);
}

int main(int argc, char **argv) {
    Function *loaded = load(argv[3]);
    Function functions[] = {loaded[0], loaded[1], loaded[2]};
    // These are volatile so that no call is put off until the recording has begun.
    volatile size_t page = getpagesize();
    volatile int is_program = strcmp(argv[1], "program") == 0, is_library = strcmp(argv[1], "library") == 0;
    if (strcmp(argv[2], "during") == 0) running();
    if (is_program) {
        move_in_one_step(__executable_start, (__etext - __executable_start + page - 1) / page * page);
    } else if (is_library) {
        char *low = (char *)functions[0], *high = (char *)functions[2];
        replace(low, low, high - low + page);
        replace((char *)functions[1], other, 64);
    } else {
        dlclose(library);
        for (int at = 0; at < 3; at++) replace((char *)functions[at], other, 64);
    }
    for (int turn = 0; running(); turn++) functions[turn % 3]();
}
