/* This file handles fork() on the CPU back end, so that each process sees only its own writes.
 *
 * Just before a fork, every mapping is made private. The kernel then copies on write for both
 * sides, as it does for ordinary memory, and nobody writes to the blocks that the child maps.
 *
 * What the parent writes from then on is anonymous memory, which cannot be dropped. It is therefore
 * written back: copied to new blocks, which are mapped shared in its place. A write between the
 * copy and the new mapping would be lost, so the other threads are paused meanwhile.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend.h"

/* Scattered writes split a space into at most about this many mappings. Linux allows 65,530. */
#define MAX_MAPPINGS 8192
#define RETRY_NS 5000000000u

#define PAGEMAP_PRESENT (1ull << 63)
#define PAGEMAP_SWAPPED (1ull << 62)
#define PAGEMAP_FILE (1ull << 61)

/* This lock is taken before any space's lock. */
static pthread_mutex_t spaces_lock = PTHREAD_MUTEX_INITIALIZER;
static struct cpu_space *spaces;

/* Print a warning, since neither a fork nor the eviction thread has a caller to return it to. */
static void warn_once(struct cpu_space *cpu, const char *what, const char *why,
                      const char *remedy) {
    if (!cpu->has_warned) dprintf(STDERR_FILENO, "overspill: %s (%s). %s\n", what, why, remedy);
    cpu->has_warned = true;
}

/* Remap everything that can be remapped, and return the last error. */
static int map_all(struct cpu_space *cpu, bool is_private) {
    int error = 0;
    for (ovs_buffer *buffer = cpu->base.buffers; buffer; buffer = buffer->next) {
        const struct cpu_buffer *table = cpu_buffer_of(buffer);
        for (size_t first = 0, end; first < table->mapped; first = end) {
            end = cpu_run_end(buffer, first, table->mapped);
            struct granule run = table->granules[first];
            if (run.is_private == is_private) continue;
            int failure = cpu_map(buffer, first, end, run.block, is_private);
            if (failure) error = failure;
        }
    }
    return error;
}

static void before_fork(void) {
    pthread_mutex_lock(&spaces_lock);
    for (struct cpu_space *cpu = spaces; cpu; cpu = cpu->next) {
        pthread_mutex_lock(&cpu->base.lock);
        cpu->child_token = file_note_fork(&cpu->file);
        int error = map_all(cpu, true);
        if (error)
            warn_once(cpu, "Paged memory could not be mapped copy-on-write for a fork, so a child "
                           "that touches it gets SIGSEGV", strerror(error),
                      "Raise ulimit -d and -v, or turn off strict overcommit, or start children "
                      "with 'spawn'.");
    }
}

static void in_parent(void) {
    for (struct cpu_space *cpu = spaces; cpu; cpu = cpu->next) {
        if (cpu->child_token) munmap(cpu->child_token, 1);
        pthread_mutex_unlock(&cpu->base.lock);
    }
    pthread_mutex_unlock(&spaces_lock);
}

/* In the child the parent's spaces are only private mappings, which later forks can ignore. */
static void in_child(void) {
    for (; spaces; spaces = spaces->next)
        for (ovs_buffer *buffer = spaces->base.buffers; buffer; buffer = buffer->next)
            for (size_t granule = 0; granule < cpu_buffer_of(buffer)->mapped; granule++)
                if (!granules_of(buffer)[granule].is_private)
                    mprotect(address_of(buffer, granule), OVS_GRANULE, PROT_NONE);
    pthread_mutex_unlock(&spaces_lock);
}

__attribute__((constructor)) static void register_fork_handlers(void) {
    pthread_atfork(before_fork, in_parent, in_child);
}

void cpu_register_space(struct cpu_space *cpu) {
    pthread_mutex_lock(&spaces_lock);
    cpu->next = spaces;
    spaces = cpu;
    pthread_mutex_unlock(&spaces_lock);
}

void cpu_unregister_space(struct cpu_space *cpu) {
    pthread_mutex_lock(&spaces_lock);
    struct cpu_space **link = &spaces;
    while (*link != cpu) link = &(*link)->next;
    *link = cpu->next;
    pthread_mutex_unlock(&spaces_lock);
}

/* This counts the private bytes that are in RAM but should not be. */
struct excess {
    uint64_t written;
    /* These are clean and spilled. cpu_drop leaves those that a child also has in RAM. */
    uint64_t unwanted;
};

static int add_excess(int pagemap, const ovs_buffer *buffer, size_t first, size_t end,
                      struct excess *excess) {
    uint64_t entries[OVS_GRANULE / 4096];
    size_t page = (size_t)getpagesize(), count = OVS_GRANULE / page, size = count * sizeof *entries;
    for (size_t granule = first; granule < end; granule++) {
        if (!granules_of(buffer)[granule].is_private) continue;
        off_t at = (off_t)((uintptr_t)address_of(buffer, granule) / page * sizeof *entries);
        if (pread(pagemap, entries, size, at) != (ssize_t)size) return EIO;
        size_t present = 0, clean = 0;
        for (size_t i = 0; i < count; i++) {
            bool is_present = entries[i] & (PAGEMAP_PRESENT | PAGEMAP_SWAPPED);
            present += is_present;
            clean += is_present && entries[i] & PAGEMAP_FILE;
        }
        excess->written += (present - clean) * page;
        if (!is_wanted(buffer, granule)) excess->unwanted += clean * page;
    }
    return 0;
}

static int copy_to_new_blocks(const ovs_buffer *buffer, size_t first, size_t end) {
    struct spill_file *file = &cpu_of(buffer->space)->file;
    size_t count = end - first, size = count * OVS_GRANULE;
    uint32_t block, old[count];
    for (size_t i = 0; i < count; i++) old[i] = granules_of(buffer)[first + i].block;
    int error = file_take_blocks(file, count, &block);
    if (error) return error;
    error = file_allocate_disk(file, block, count);
    for (ssize_t done = 0, written; !error && (size_t)done < size; done += written) {
        written = pwrite(file->fd, address_of(buffer, first) + done, size - (size_t)done,
                         offset_of(block) + done);
        if (written < 0) error = errno;
    }
    if (!error) error = cpu_map(buffer, first, end, block, false);
    for (size_t i = 0; i < count; i++) {
        file_retire(file, error ? block + (uint32_t)i : old[i]);
        posix_fadvise(file->fd, offset_of(old[i]), OVS_GRANULE, POSIX_FADV_DONTNEED);
    }
    file_reclaim(file);
    return error;
}

/* Write a buffer back, `step` granules at a time. The other threads must be paused. */
static int write_back_buffer(int pagemap, const ovs_buffer *buffer, size_t step) {
    size_t mapped = cpu_buffer_of(buffer)->mapped;
    int error = 0;
    for (size_t first = 0; !error && first < mapped; first += step) {
        size_t end = min_u64(first + step, mapped);
        struct excess excess = {0};
        if ((error = add_excess(pagemap, buffer, first, end, &excess))) break;
        if (excess.written) error = copy_to_new_blocks(buffer, first, end);
        else if (excess.unwanted)
            for (size_t granule = first; granule < end; granule++)
                if (!is_wanted(buffer, granule))
                    madvise(address_of(buffer, granule), OVS_GRANULE, MADV_DONTNEED);
    }
    return error;
}

/* Write all buffers back, and return the reason for a failure or NULL. Once the children are gone,
 * this makes every mapping shared again. */
static const char *write_back(struct cpu_space *cpu, int pagemap) {
    const ovs_counters *counters = &cpu->base.counters;
    size_t step = (counters->fast_bytes + counters->slow_bytes) / OVS_GRANULE / MAX_MAPPINGS + 1;
    if (!cpu_pause_threads()) return "a thread could not be paused";
    int error = 0;
    for (const ovs_buffer *buffer = cpu->base.buffers; buffer && !error; buffer = buffer->next)
        error = write_back_buffer(pagemap, buffer, step);
    if (!error && !file_has_children(&cpu->file)) error = map_all(cpu, false);
    cpu_resume_threads();
    return error ? strerror(error) : NULL;
}

uint64_t cpu_write_back(struct cpu_space *cpu, bool force) {
    if (now_ns() < cpu->retry_ns) return 0;
    int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC), error = 0;
    struct excess excess = {0};
    for (const ovs_buffer *buffer = cpu->base.buffers; buffer && !error; buffer = buffer->next)
        error = add_excess(pagemap, buffer, 0, cpu_buffer_of(buffer)->mapped, &excess);
    uint64_t bytes = excess.written + excess.unwanted;
    bool is_due = force || bytes > cpu->base.stray_limit;
    const char *why = error    ? "/proc/self/pagemap cannot be read"
                      : is_due ? write_back(cpu, pagemap)
                               : NULL;
    if (pagemap >= 0) close(pagemap);
    if (why) {
        cpu->retry_ns = now_ns() + RETRY_NS;
        warn_once(cpu, "What is written to paged memory after a fork stays in RAM for now, "
                       "outside the budget", why,
                  "Keep room on the spill folder's disk for a second copy, or start children "
                  "with 'spawn'.");
    }
    return is_due ? 0 : bytes;
}
