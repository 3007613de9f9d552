/* This file reads the call stack to tell which library made an allocation or launched a kernel. */
#include <execinfo.h>
#include <link.h>
#include <pthread.h>
#include <string.h>

#include "interposer.h"

#define FRAMES 12 /* This covers our frames, a runtime's, and the library's own. */

struct search {
    void *frames[FRAMES];
    int count;
};

static const char *file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static bool communicates(const char *path) {
    static const char *const names[] = {"libnccl", "libnvshmem", "libuct",
                                        "libucp",  "libmpi",     NULL};
    return starts_with_any(file_name(path), names);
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

/* --- Finding a kernel's origin runs at launches, so the libraries' addresses are cached. --- */

#define LAUNCH_FRAMES 40 /* cuDNN's call stacks are deep. */
#define MAX_LIBRARIES 64

enum owner { OTHER, RUNTIME, NVIDIA_LIBRARY, PYTORCH };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct libraries {
    /* This is the loader's count of loads and unloads at the listing. */
    unsigned long long changes;
    size_t count;
    struct {
        uintptr_t start, size;
        enum owner owner;
    } code[MAX_LIBRARIES];
} known;

static enum owner owner_named(const char *name) {
    static const char *const nvidia[] = {"libcublas",   "libcudnn",    "libcufft", "libcurand",
                                         "libcusolver", "libcusparse", NULL};
    if (starts_with(name, "libtorch_cuda")) return PYTORCH;
    if (starts_with(name, "libcudart.so")) return RUNTIME;
    return starts_with_any(name, nvidia) ? NVIDIA_LIBRARY : OTHER;
}

static int list_library(struct dl_phdr_info *library, size_t size, void *is_listing) {
    (void)size;
    if (!*(bool *)is_listing) {
        if (known.changes == library->dlpi_adds + library->dlpi_subs) return 1;
        known = (struct libraries){.changes = library->dlpi_adds + library->dlpi_subs};
        *(bool *)is_listing = true;
    }
    for (int i = 0; i < library->dlpi_phnum && known.count < MAX_LIBRARIES; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_X)) continue;
        uintptr_t start = library->dlpi_addr + segment->p_vaddr;
        bool is_ours = (uintptr_t)list_library - start < segment->p_memsz;
        enum owner owner = is_ours ? RUNTIME : owner_named(file_name(library->dlpi_name));
        if (owner == OTHER) continue;
        known.code[known.count].start = start;
        known.code[known.count].size = segment->p_memsz;
        known.code[known.count++].owner = owner;
    }
    return 0;
}

static enum owner owner_at(void *address) {
    for (size_t i = 0; i < known.count; i++)
        if ((uintptr_t)address - known.code[i].start < known.code[i].size)
            return known.code[i].owner;
    return OTHER;
}

/* Find the origin, and return false if all the frames are the runtime's or a library's. */
static bool find_origin(void **frames, int count, enum origin *origin) {
    bool is_listing = false, is_in_library = false;
    enum owner owner = RUNTIME;
    pthread_mutex_lock(&mutex);
    dl_iterate_phdr(list_library, &is_listing);
    for (int i = 0; i < count && owner != PYTORCH && owner != OTHER; i++)
        is_in_library |= (owner = owner_at(frames[i])) == NVIDIA_LIBRARY;
    pthread_mutex_unlock(&mutex);
    if (owner == PYTORCH) *origin = is_in_library ? FROM_LIBRARY_FOR_PYTORCH : FROM_PYTORCH;
    else *origin = is_in_library ? FROM_LIBRARY : FROM_ELSEWHERE;
    return owner == PYTORCH || owner == OTHER;
}

enum origin launch_origin(void) {
    void *frames[LAUNCH_FRAMES];
    enum origin origin;
    /* Unwinding takes time for each frame, and the first half nearly always decides. */
    if (!find_origin(frames, backtrace(frames, LAUNCH_FRAMES / 2), &origin))
        find_origin(frames, backtrace(frames, LAUNCH_FRAMES), &origin);
    return origin;
}
