// Loads a build of plugin.c.
#pragma once

#include <dlfcn.h>

#include "pace.h"

typedef void (*Function)(void);

static void *library;

// Unloads the last library, and gives the functions of this one.
FRAME static Function *load(const char *path) {
    if (library) dlclose(library);
    CHECK(library = dlopen(path, RTLD_NOW));
    return dlsym(library, "functions");
}
