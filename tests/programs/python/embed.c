// The interpreter within a program of another name.
#include <Python.h>

int main(int count, char **arguments) { return Py_BytesMain(count, arguments); }
