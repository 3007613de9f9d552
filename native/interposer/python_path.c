/* This file puts our sitecustomize, which starts the weight planner, on a pod's import path. A
 * variable from the device plugin would replace the image's own PYTHONPATH, so this adds to it. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((constructor)) static void extend_python_path(void) {
    const char *ours = getenv("_OVERSPILL_PYTHONPATH"), *path = getenv("PYTHONPATH");
    if (!ours || (path && strstr(path, ours))) return;
    char *both;
    if (!dlsym(RTLD_DEFAULT, "Py_Initialize")) {
        dlerror(); /* Clear our error, so that the program does not find it. */
    } else if (!path || !*path) {
        setenv("PYTHONPATH", ours, 1);
    } else if (asprintf(&both, "%s:%s", ours, path) >= 0) {
        setenv("PYTHONPATH", both, 1);
        free(both);
    }
}
