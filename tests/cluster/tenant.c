/* A CUDA program that knows nothing of Overspill, for an image with no Python.
 *
 *   tenant MIB once|stay|bare
 *
 * It allocates that much, or as much as it can, and checks a mark in each piece. To stay is to go
 * on checking until SIGTERM. To be bare is to stay, with no environment.
 */
#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PIECE_MIB 32
#define MOST_PIECES 256

static void *driver;
static volatile sig_atomic_t is_told_to_end;

#define ATTEMPT(name, ...) ((int (*)())dlsym(driver, #name))(__VA_ARGS__)
#define CALL(name, ...) check(!ATTEMPT(name, __VA_ARGS__), #name)

static void check(int is_well, const char *what) {
    if (is_well) return;
    printf("%s failed\n", what);
    exit(1);
}

static void end(int number) { is_told_to_end = number; }

/* NVIDIA's runtime shows that GPU alone. The fake shows both. */
static int visible_device(void) {
    unsigned char uuid[16], wanted;
    const char *visible = getenv("_OVERSPILL_GPU");
    check(visible && sscanf(visible, "%2hhx", &wanted) == 1, "reading _OVERSPILL_GPU");
    CALL(cuDeviceGetUuid_v2, uuid, 0);
    return uuid[0] == wanted ? 0 : 1;
}

static size_t allocate(uint64_t *pieces, size_t wanted) {
    void *context;
    check((driver = dlopen("libcuda.so.1", RTLD_NOW)) != NULL, "dlopen");
    CALL(cuInit, 0);
    CALL(cuDevicePrimaryCtxRetain, &context, visible_device());
    CALL(cuCtxSetCurrent, context);
    size_t count = 0;
    for (; count < wanted && count < MOST_PIECES; count++) {
        if (ATTEMPT(cuMemAlloc_v2, &pieces[count], (size_t)PIECE_MIB << 20)) break;
        CALL(cuMemsetD8Async, pieces[count], (int)count, (size_t)1, NULL);
    }
    return count;
}

int main(int count, char **arguments) {
    static uint64_t pieces[MOST_PIECES];
    check(count == 3, "reading the arguments");
    if (!strcmp(arguments[2], "bare"))
        check(!execle(arguments[0], arguments[0], arguments[1], "stay", NULL, (char *[]){NULL}),
              "execle");
    signal(SIGTERM, end);
    size_t wanted = (size_t)atoi(arguments[1]) / PIECE_MIB;
    size_t held = wanted ? allocate(pieces, wanted) : 0;
    printf("holds %zu MiB on glibc %s\n", held * PIECE_MIB, gnu_get_libc_version());
    fflush(stdout);
    do {
        for (size_t i = 0; i < held; i++) {
            unsigned char mark;
            CALL(cuMemcpyAsync, &mark, pieces[i], (size_t)1, NULL);
            CALL(cuStreamSynchronize, NULL);
            check(mark == i, "reading back");
        }
        sleep(1);
    } while (!strcmp(arguments[2], "stay") && !is_told_to_end);
}
