/* On the CPU a staging slot is the backing buffer itself. Threads populate it ahead of its use, and
 * its release drops it again.
 * The capacity bounds the granules that slots hold in RAM. */
#include <stdlib.h>

#include "backend.h"

/* One thread reads a granule at a time; a disk needs several requests in flight. */
#define READERS 4

struct cpu_slot {
    ovs_slot base;
    struct cpu_slot *next;
    size_t first, end; /* granules */
    size_t unread;     /* the first granule that no reader has taken */
    size_t reading;
    uint64_t read_ns; /* its share of the readers' time */
};

struct cpu_ring {
    size_t free_granules;
    struct cpu_slot *slots; /* unreleased, oldest first */
    struct cpu_slot *spare;
    uint64_t timed_until;
    pthread_cond_t work, progress;
    pthread_t readers[READERS];
    int reader_count;
    bool closing;
};

static struct cpu_slot *first_unread(const struct cpu_ring *ring) {
    struct cpu_slot *slot = ring->slots;
    while (slot && slot->unread == slot->end) slot = slot->next;
    return slot;
}

static void *read_ahead(void *argument) {
    ovs_space *space = argument;
    pthread_mutex_lock(&space->lock);
    struct cpu_ring *ring = cpu_of(space)->ring;
    while (!ring->closing) {
        struct cpu_slot *slot = first_unread(ring);
        if (!slot) {
            pthread_cond_wait(&ring->work, &space->lock);
            continue;
        }
        size_t granule = slot->unread++;
        uint64_t start = now_ns();
        slot->reading++;
        pthread_mutex_unlock(&space->lock);
        cpu_populate(slot->base.buffer, granule); /* if it fails, the user's own fault reads it */
        pthread_mutex_lock(&space->lock);
        slot->reading--;
        uint64_t now = now_ns();
        space->counters.staging_ns += now - ring->timed_until;
        slot->read_ns += now - (ring->timed_until > start ? ring->timed_until : start);
        ring->timed_until = now;
        if (slot->unread == slot->end && !slot->reading)
            TRACE(space, OVS_FETCHED, slot->base.source, slot->base.size, slot->base.spilled_bytes,
                  now - slot->read_ns, slot->read_ns);
        pthread_cond_broadcast(&ring->progress);
    }
    pthread_mutex_unlock(&space->lock);
    return NULL;
}

static void free_slots(struct cpu_slot *slot) {
    while (slot) {
        struct cpu_slot *next = slot->next;
        free(slot);
        slot = next;
    }
}

static void close_ring(ovs_space *space) {
    struct cpu_ring *ring = cpu_of(space)->ring;
    ring->closing = true;
    pthread_cond_broadcast(&ring->work);
    pthread_mutex_unlock(&space->lock);
    for (int i = 0; i < ring->reader_count; i++) pthread_join(ring->readers[i], NULL);
    pthread_mutex_lock(&space->lock);
    free_slots(ring->slots);
    free_slots(ring->spare);
    pthread_cond_destroy(&ring->work);
    pthread_cond_destroy(&ring->progress);
    free(ring);
    cpu_of(space)->ring = NULL;
}

static ovs_status open_ring(ovs_space *space, size_t capacity, uint64_t *base) {
    (void)base;
    struct cpu_ring *ring = cpu_of(space)->ring = calloc(1, sizeof *ring);
    if (!ring) return out_of_heap();
    ring->free_granules = capacity / OVS_GRANULE;
    ring->timed_until = now_ns();
    pthread_cond_init(&ring->work, NULL);
    pthread_cond_init(&ring->progress, NULL);
    for (; ring->reader_count < READERS; ring->reader_count++) {
        ovs_status status = cpu_start_thread(&ring->readers[ring->reader_count], read_ahead, space);
        if (status) {
            close_ring(space);
            return status;
        }
    }
    return OVS_OK;
}

static ovs_status begin(ovs_space *space, void *stream, bool every_stream) {
    (void)stream, (void)every_stream;
    struct cpu_space *cpu = cpu_of(space);
    /* Shared pages are quicker to drop. This is done here so that an idle program is not paused. */
    if (cpu->private_granules && !file_has_children(&cpu->file)) cpu_write_back(cpu, true);
    cpu->ring->timed_until = now_ns();
    return OVS_OK;
}

/* A held granule takes room whatever its tier, so that a move cannot upset the count. */
static ovs_status fetch(const ovs_slot *range, ovs_slot **out) {
    ovs_space *space = range->space;
    struct cpu_ring *ring = cpu_of(space)->ring;
    struct granule *granules = granules_of(range->buffer);
    size_t first = range->offset / OVS_GRANULE;
    size_t end = (range->offset + range->size - 1) / OVS_GRANULE + 1;
    size_t needed = 0;
    for (size_t granule = first; granule < end; granule++) needed += !granules[granule].holds;
    if (needed > ring->free_granules) return OVS_OK;

    struct cpu_slot *slot = ring->spare;
    if (slot) ring->spare = slot->next;
    else if (!(slot = malloc(sizeof *slot))) return out_of_heap();
    *slot = (struct cpu_slot){.base = *range, .first = first, .end = end, .unread = first};
    for (size_t granule = first; granule < end; granule++)
        if (!granules[granule].holds++ && is_spilled(range->buffer, granule))
            space->counters.staged_bytes += OVS_GRANULE;
    ring->free_granules -= needed;

    struct cpu_slot **link = &ring->slots;
    while (*link) link = &(*link)->next;
    *link = slot;
    pthread_cond_broadcast(&ring->work);
    *out = &slot->base;
    return OVS_OK;
}

static void wait_for_readers(ovs_space *space, const struct cpu_slot *slot) {
    while (slot->unread < slot->end || slot->reading)
        pthread_cond_wait(&cpu_of(space)->ring->progress, &space->lock);
}

static ovs_status acquire(ovs_slot *base, void *stream, uint64_t *address) {
    (void)stream;
    ovs_space *space = base->buffer->space;
    struct cpu_slot *slot = (struct cpu_slot *)base;
    bool waits = slot->unread < slot->end || slot->reading;
    uint64_t start = now_ns();
    wait_for_readers(space, slot);
    uint64_t waited = now_ns() - start;
    space->counters.stall_ns += waited;
    if (waits) TRACE(space, OVS_STALLED, base->source, base->size, 0, start, waited);
    *address = base->buffer->address + base->offset;
    return OVS_OK;
}

static ovs_status release(ovs_slot *base) {
    struct cpu_slot *slot = (struct cpu_slot *)base;
    ovs_space *space = base->buffer->space;
    struct cpu_ring *ring = cpu_of(space)->ring;
    slot->unread = slot->end;
    wait_for_readers(space, slot);
    for (size_t granule = slot->first; granule < slot->end; granule++)
        ring->free_granules += !--granules_of(base->buffer)[granule].holds;
    cpu_drop(base->buffer, slot->first, slot->end, false);

    struct cpu_slot **link = &ring->slots;
    while (*link != slot) link = &(*link)->next;
    *link = slot->next;
    slot->next = ring->spare;
    ring->spare = slot;
    return OVS_OK;
}

const struct ring_backend cpu_ring_backend = {
    .open = open_ring, .close = close_ring, .begin = begin,
    .fetch = fetch,    .acquire = acquire,  .release = release,
};
