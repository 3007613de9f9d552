/* This header declares what the files of the CPU back end share.
 *
 * Every buffer maps parts of one spill file. A page is resident while it is populated, and is
 * evicted by dropping it from the process and from the page cache. Its bytes are the same either
 * way, so nothing here can change a result, and nothing has to wait for work in flight.
 *
 * The mappings are shared with the file until the process forks. fork.c says what happens then.
 */
#ifndef OVS_CPU_BACKEND_H
#define OVS_CPU_BACKEND_H

#include <stdatomic.h>

#include "../core.h"

/* A granule is 2 MiB of a buffer, and is stored in one block of the spill file. */
struct granule {
    uint32_t holds;  /* This many slots need it in RAM. */
    uint32_t block;  /* This is its place in the file. */
    bool is_private; /* It is mapped copy-on-write. */
};

struct cpu_buffer {
    size_t mapped;   /* This many granules are mapped. */
    size_t assigned; /* This many have a block, which includes some to grow into. */
    struct granule granules[];
};

/* The spill file is an array of blocks, each of one granule. */
struct spill_file {
    int fd;
    struct block *blocks;
    size_t capacity, retired; /* Both count blocks. */
    int fork_locks;           /* Byte n of this file is locked while the nth fork's child lives. */
    uint64_t forks;
    uint64_t untracked_fork; /* This is the last fork whose lock could not be taken. */
};

struct cpu_space {
    ovs_space base;
    struct spill_file file;
    bool whole_faults; /* A page fault reads exactly one granule. */
    struct cpu_ring *ring;

    struct cpu_space *next; /* This links the spaces of the process. */
    void *child_token;      /* This is set only during a fork. */
    size_t private_granules;
    uint64_t retry_ns; /* After a failed write-back, the next one waits until this time. */
    bool has_warned;

    pthread_t evictor;
    pthread_cond_t wake_evictor;
    bool closing;
};

static inline struct cpu_space *cpu_of(ovs_space *space) { return (struct cpu_space *)space; }
static inline struct cpu_buffer *cpu_buffer_of(const ovs_buffer *buffer) {
    return buffer->backend_data;
}
static inline struct granule *granules_of(const ovs_buffer *buffer) {
    return cpu_buffer_of(buffer)->granules;
}
static inline char *address_of(const ovs_buffer *buffer, size_t granule) {
    return (char *)buffer->address + granule * OVS_GRANULE;
}
static inline off_t offset_of(size_t block) { return (off_t)(block * OVS_GRANULE); }
static inline bool is_spilled(const ovs_buffer *buffer, size_t granule) {
    return granule < buffer->size / OVS_GRANULE &&
           buffer->pages[granule * OVS_GRANULE / buffer->page_size].frame.tier == OVS_SLOW;
}
static inline bool is_wanted(const ovs_buffer *buffer, size_t granule) {
    return !is_spilled(buffer, granule) || granules_of(buffer)[granule].holds;
}

/* The functions that return an int return 0 or an errno. They take no lock and do not call malloc,
 * so they may run while the other threads are paused. */

/* spill_file.c */
/* Take the lowest run of `count` free blocks. `first` receives its start. */
int file_take_blocks(struct spill_file *file, size_t count, uint32_t *first);
/* Allocate disk space for blocks that were taken. They then read as zeros. */
int file_allocate_disk(struct spill_file *file, uint32_t first, size_t count);
/* Note that this process no longer maps the block. file_reclaim frees it once no child does. */
void file_retire(struct spill_file *file, uint32_t block);
void file_reclaim(struct spill_file *file);
/* Count a fork. Its child counts as alive while any process maps the page that is returned. */
void *file_note_fork(struct spill_file *file);
bool file_has_children(const struct spill_file *file);
void file_close(struct spill_file *file);

/* pages.c */
bool cpu_has_whole_faults(int fd);
/* Return the end of the run from `first` whose blocks are consecutive and mapped alike. */
size_t cpu_run_end(const ovs_buffer *buffer, size_t first, size_t end);
/* Map consecutive blocks over the granules in one step. After a failure nothing has changed. */
int cpu_map(const ovs_buffer *buffer, size_t first, size_t end, uint32_t block, bool is_private);
ovs_status cpu_reserve(ovs_buffer *buffer);
ovs_status cpu_extend(ovs_buffer *buffer, size_t size);
void cpu_unreserve(ovs_buffer *buffer);
ovs_status cpu_populate(const ovs_buffer *buffer, size_t granule);
/* Evict from RAM those of the granules that are spilled and that no slot needs. Without `wait`,
 * modified ones leave the process at once, but leave the page cache only when a later call finds
 * them written. Private pages that were written stay until cpu_write_back. */
ovs_status cpu_drop(const ovs_buffer *buffer, size_t first, size_t end, bool wait);

/* fork.c */
void cpu_register_space(struct cpu_space *cpu);
void cpu_unregister_space(struct cpu_space *cpu);
/* Evict the private pages that cpu_drop cannot, if they exceed the stray limit or if `force` is
 * set. Return how many bytes of them were left because they were within the limit. */
uint64_t cpu_write_back(struct cpu_space *cpu, bool force);

/* pause_threads.c */
/* Stop all other threads until cpu_resume_threads. They may be holding any lock, even malloc's. */
bool cpu_pause_threads(void);
void cpu_resume_threads(void);

/* eviction_thread.c */
/* This counts the file bytes that all CPU spaces keep in RAM on purpose. */
extern atomic_int_fast64_t cpu_wanted_bytes;
void *cpu_evict_strays(void *space);

/* space.c */
ovs_status cpu_start_thread(pthread_t *thread, void *(*body)(void *), void *argument);

/* pipeline.c */
extern const struct ring_backend cpu_ring_backend;

#endif
