/* This file writes the journal behind --trace, and NVTX ranges.
 * `diagnostics/trace/recording.py` reads the journal.
 *
 * A record is one write to a file that is open for appending, so that processes can share the
 * journal, and it is whole however they end. Tracing stops once the journal is full or removed.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core.h"

#define MAX_JOURNAL_BYTES ((off_t)64 << 20)
#define MAX_NAME_LENGTH 200

static struct stat identity;
static atomic_int journal = -1;
static int (*nvtx_push)(const char *);
static int (*nvtx_pop)(void);

bool ovs_is_tracing(void) { return atomic_load_explicit(&journal, memory_order_relaxed) >= 0; }

ovs_status ovs_trace_open(const char *journal_path, const char *nvtx) {
    int fd = journal_path ? open(journal_path, O_WRONLY | O_APPEND | O_CLOEXEC) : -1;
    if (journal_path && (fd < 0 || fstat(fd, &identity)))
        return fail(OVS_FAILED, "could not open the trace's journal");
    void *library = nvtx ? dlopen(nvtx, RTLD_NOW | RTLD_LOCAL) : NULL;
    if (library) {
        *(void **)&nvtx_push = dlsym(library, "nvtxRangePushA");
        *(void **)&nvtx_pop = dlsym(library, "nvtxRangePop");
    }
    if ((fd = atomic_exchange(&journal, fd)) >= 0) close(fd);
    return OVS_OK;
}

__attribute__((constructor)) static void open_inherited_journal(void) {
    const char *inherited = secure_getenv("_OVERSPILL_TRACE"); /* In a pod, sudo loads this too. */
    if (inherited) ovs_trace_open(inherited, getenv("_OVERSPILL_NVTX"));
}

/* A program that closes every descriptor may have given our number to a file of its own. */
static bool is_still_ours(int fd, struct stat *now) {
    return !fstat(fd, now) && now->st_dev == identity.st_dev && now->st_ino == identity.st_ino;
}

void ovs_trace(const ovs_space *space, ovs_event event, const char *name) {
    int fd = journal;
    struct stat now;
    if (fd < 0) return;
    /* The descriptor stays open, since another thread may be about to write to it. */
    if (!is_still_ours(fd, &now) || now.st_size >= MAX_JOURNAL_BYTES || !now.st_nlink) {
        journal = -1;
        return;
    }
    struct {
        ovs_record record;
        char name[MAX_NAME_LENGTH];
    } entry;
    size_t length = name ? strnlen(name, MAX_NAME_LENGTH) : 0;
    if (!event.start_ns) event.start_ns = now_ns();
    entry.record = (ovs_record){
        event, (uint64_t)space, (uint32_t)getpid(), (uint32_t)syscall(SYS_gettid), length,
    };
    if (length) memcpy(entry.name, name, length);
    size_t size = sizeof entry.record + length;
    if (write(fd, &entry, size) != (ssize_t)size) journal = -1;
}

void ovs_range_push(const char *name) {
    if (nvtx_push && nvtx_pop) nvtx_push(name);
}

void ovs_range_pop(void) {
    if (nvtx_push && nvtx_pop) nvtx_pop();
}
