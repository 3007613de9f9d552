/* What the files of the CPU back end share.
 *
 * Every buffer is a shared mapping of one file. A page is fast while it is populated, and slow
 * once it is dropped from the process and from the page cache. Its bytes are the same either way,
 * so nothing here can change a result, and nothing has to wait for work in flight.
 */
#ifndef OVS_CPU_BACKEND_H
#define OVS_CPU_BACKEND_H

#include <stdatomic.h>

#include "core.h"

struct cpu_buffer {
    off_t file_offset;
    unsigned forks;   /* fork_count() when it was mapped */
    uint32_t holds[]; /* per granule: the slots that need it in RAM */
};

struct cpu_space {
    ovs_space base;
    int fd;
    off_t file_size;
    bool whole_faults; /* a page fault reads exactly one granule */
    struct cpu_ring *ring;

    pthread_t sweeper;
    pthread_cond_t wake_sweeper;
    bool closing;
};

static inline struct cpu_space *cpu_of(ovs_space *space) { return (struct cpu_space *)space; }
static inline uint32_t *holds_of(const ovs_buffer *buffer) {
    return ((struct cpu_buffer *)buffer->detail)->holds;
}
static inline bool is_spilled(const ovs_buffer *buffer, size_t granule) {
    return buffer->pages[granule * OVS_GRANULE / buffer->page_size].frame.tier == OVS_SLOW;
}

/* cpu_pages.c */
bool cpu_has_whole_faults(int fd);
ovs_status cpu_reserve(ovs_buffer *buffer);
ovs_status cpu_extend(ovs_buffer *buffer, size_t size);
void cpu_unreserve(ovs_buffer *buffer);
ovs_status cpu_populate(const ovs_buffer *buffer, size_t granule);
/* Drops those of the granules that are spilled and not held. Without `wait`, modified ones leave
 * the process at once, but the page cache only when a later call finds them written. */
ovs_status cpu_drop(const ovs_buffer *buffer, size_t first, size_t end, bool wait);

/* cpu_sweeper.c */
/* The file bytes that all CPU spaces have in RAM on purpose. */
extern atomic_int_fast64_t cpu_wanted_bytes;
void *cpu_sweep(void *space);

/* cpu_space.c */
ovs_status cpu_start_thread(pthread_t *thread, void *(*body)(void *), void *argument);

/* cpu_ring.c */
extern const struct ring_backend cpu_ring_backend;

#endif
