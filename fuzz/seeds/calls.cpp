// A little of all that symbols and unwind tables describe: mangled names, inlined calls, a cold part and a PLT.
extern "C" void elsewhere(char *);

namespace space {
template <typename T> inline T inner(volatile T &value) { return value * 3; }

struct Thing {
    volatile long count;
    long outer() { return inner(count) + inner(count); }
};

[[gnu::noinline]] long sized(Thing &thing, int size) {
    elsewhere(static_cast<char *>(__builtin_alloca(size)));
    if (size == 7) __builtin_trap();
    return thing.outer();
}
}

extern "C" long aligned(int size) {
    alignas(64) space::Thing thing{size};
    elsewhere(static_cast<char *>(__builtin_alloca(size)));
    return space::sized(thing, size) + thing.outer();
}
