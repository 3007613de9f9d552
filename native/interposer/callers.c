/* Telling a communication library's allocations from the program's, by the call stack. */
#include <execinfo.h>
#include <link.h>
#include <string.h>

#include "interposer.h"

#define FRAMES 12 /* ours, a runtime's, and the library's own */

struct search {
    void *frames[FRAMES];
    int count;
};

static bool communicates(const char *path) {
    static const char *const libraries[] = {"libnccl", "libnvshmem", "libuct", "libucp", "libmpi"};
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    for (size_t i = 0; i < sizeof libraries / sizeof *libraries; i++)
        if (!strncmp(name, libraries[i], strlen(libraries[i]))) return true;
    return false;
}

static int is_on_the_stack(struct dl_phdr_info *library, size_t size, void *data) {
    (void)size;
    struct search *search = data;
    if (!communicates(library->dlpi_name)) return 0;
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        uintptr_t start = library->dlpi_addr + segment->p_vaddr;
        for (int frame = 0; frame < search->count && segment->p_type == PT_LOAD; frame++)
            if ((uintptr_t)search->frames[frame] - start < segment->p_memsz) return 1;
    }
    return 0;
}

static int is_loaded(struct dl_phdr_info *library, size_t size, void *data) {
    (void)size, (void)data;
    return communicates(library->dlpi_name);
}

bool called_for_communication(void) {
    if (!dl_iterate_phdr(is_loaded, NULL)) return false;
    struct search search;
    search.count = backtrace(search.frames, FRAMES);
    return dl_iterate_phdr(is_on_the_stack, &search);
}
