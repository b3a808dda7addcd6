// The symbols by which CPython is known, for the version MINOR, and an interpreter with a cold part.
const unsigned long Py_Version = 3 << 24 | MINOR << 16 | 0xf0;
char _PyRuntime[512] = "xdebugpy";
char PyCode_Type[8];

__attribute__((cold)) void fail(int);

void PyEval_EvalCode(void) {}

void _PyEval_EvalFrameDefault(volatile int *state) {
#pragma GCC unroll 10
    for (int step = 0; step < 10; step++)
        if (*state == step) fail(step);
}
