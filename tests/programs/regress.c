// Splits its time 4 : 3 : 3. The arguments say how much `parse` and `render` do, in percent of the usual.
// Turns are short and vary in length, so that a busy machine slows all three alike and none keeps step with the sampling.
#include "pace.h"

#define SPIN(turns) \
    for (unsigned turn = 0, end = (turns); turn < end; turn++) __asm__ volatile("" : "+r"(turn))
// Loops that are aligned alike run equally fast.
#define STAGE FRAME __attribute__((aligned(64)))

STAGE void parse(unsigned turns) { SPIN(turns); }

STAGE void check(unsigned turns) { SPIN(turns); }

STAGE void render(unsigned turns) { SPIN(turns); }

int main(int count, char **arguments) {
    CHECK(count == 3);
    unsigned parsing = atoi(arguments[1]), rendering = atoi(arguments[2]);
    while (running()) {
        unsigned unit = 200 + rand() % 200;
        parse(4 * unit * parsing);
        check(3 * unit * 100);
        render(3 * unit * rendering);
    }
}
