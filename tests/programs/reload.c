// reload FIRST SECOND: takes turns with two libraries at one address.
#include "plugin.h"

FRAME void use_first(Function function) {
    for (int round = 0; round < 20; round++) function();
}

FRAME void use_second(Function function) {
    for (int round = 0; round < 20; round++) function();
}

int main(int argc, char **argv) {
    Function function = load(argv[1])[0];
    while (running()) {
        use_first(function);
        CHECK(load(argv[2])[0] == function);
        use_second(function);
        CHECK(load(argv[1])[0] == function);
    }
}
