/* What the files of the CPU back end share.
 *
 * Every buffer maps parts of one file. A page is fast while it is populated, and slow once it is
 * dropped from the process and from the page cache. Its bytes are the same either way, so nothing
 * here can change a result, and nothing has to wait for work in flight.
 *
 * The mappings are shared with the file until the process forks. fork.c says what happens then.
 */
#ifndef OVS_CPU_BACKEND_H
#define OVS_CPU_BACKEND_H

#include <stdatomic.h>

#include "../core.h"

struct granule {
    uint32_t holds;  /* the slots that need it in RAM */
    uint32_t block;  /* where the file has it */
    bool is_private; /* it is mapped copy-on-write */
};

struct cpu_buffer {
    size_t mapped;   /* granules */
    size_t assigned; /* those that have a block: the mapped ones, and some to grow into */
    struct granule granules[];
};

/* The spill file is a row of blocks, each of one granule. */
struct spill_file {
    int fd;
    struct block *blocks;
    size_t capacity, retired; /* blocks */
    int fork_locks;           /* a file whose byte n is locked while the nth fork's child lives */
    uint64_t forks;
    uint64_t untracked_fork; /* the last one whose lock could not be taken */
};

struct cpu_space {
    ovs_space base;
    struct spill_file file;
    bool whole_faults; /* a page fault reads exactly one granule */
    struct cpu_ring *ring;

    struct cpu_space *next; /* in this process */
    void *child_token;      /* during a fork */
    size_t private_granules;
    uint64_t retry_ns; /* after a failure to write back */
    bool has_warned;

    pthread_t sweeper;
    pthread_cond_t wake_sweeper;
    bool closing;
};

static inline struct cpu_space *cpu_of(ovs_space *space) { return (struct cpu_space *)space; }
static inline struct cpu_buffer *detail_of(const ovs_buffer *buffer) { return buffer->detail; }
static inline struct granule *granules_of(const ovs_buffer *buffer) {
    return detail_of(buffer)->granules;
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

/* Functions that return an int return 0 or an errno. They take no lock and do not call malloc, so
 * they may run while the other threads are paused. */

/* file.c */
/* `first` receives the start of the lowest run of free blocks that is long enough. */
int file_take(struct spill_file *file, size_t count, uint32_t *first);
/* Gives taken blocks their room on the disk. They then read as zeros. */
int file_claim(struct spill_file *file, uint32_t first, size_t count);
/* This process no longer maps the block. file_reclaim frees it once no child does either. */
void file_retire(struct spill_file *file, uint32_t block);
void file_reclaim(struct spill_file *file);
/* Counts a fork. Its child counts as alive while any process maps the page that is returned. */
void *file_note_fork(struct spill_file *file);
bool file_has_children(const struct spill_file *file);
void file_close(struct spill_file *file);

/* pages.c */
bool cpu_has_whole_faults(int fd);
/* Where the run from `first` ends whose blocks are consecutive and are mapped in the same way. */
size_t cpu_run_end(const ovs_buffer *buffer, size_t first, size_t end);
/* Maps consecutive blocks over the granules, in one step. After a failure nothing has changed. */
int cpu_map(const ovs_buffer *buffer, size_t first, size_t end, uint32_t block, bool is_private);
ovs_status cpu_reserve(ovs_buffer *buffer);
ovs_status cpu_extend(ovs_buffer *buffer, size_t size);
void cpu_unreserve(ovs_buffer *buffer);
ovs_status cpu_populate(const ovs_buffer *buffer, size_t granule);
/* Drops those of the granules that are spilled and not held. Without `wait`, modified ones leave
 * the process at once, but the page cache only when a later call finds them written. Private
 * pages that were written stay, until cpu_write_back. */
ovs_status cpu_drop(const ovs_buffer *buffer, size_t first, size_t end, bool wait);

/* fork.c */
void cpu_follow_forks(struct cpu_space *cpu);
void cpu_unfollow_forks(struct cpu_space *cpu);
/* Takes out of RAM the private pages that cpu_drop cannot, if they exceed the stray limit. It
 * returns the bytes of them that were within it. */
uint64_t cpu_write_back(struct cpu_space *cpu, bool however_little);

/* pause.c */
/* Until cpu_resume_threads, no other thread runs. They may be holding any lock, malloc's too. */
bool cpu_pause_threads(void);
void cpu_resume_threads(void);

/* sweeper.c */
/* The file bytes that all CPU spaces have in RAM on purpose. */
extern atomic_int_fast64_t cpu_wanted_bytes;
void *cpu_sweep(void *space);

/* space.c */
ovs_status cpu_start_thread(pthread_t *thread, void *(*body)(void *), void *argument);

/* pipeline.c */
extern const struct ring_backend cpu_ring_backend;

#endif
