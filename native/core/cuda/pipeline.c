/* On CUDA, the pipeline lays staging slots of any size end to end in a ring buffer.
 *
 * Positions only grow, and position p is byte p % capacity of the ring. The ring is mapped twice in
 * a row, so a slot that runs off its end is still contiguous. Each pass starts at the ring's first
 * byte, so the same reads get the same addresses again. All copies run on one copy stream, and are
 * ordered against their readers by events alone, so the host never waits.
 *
 * A CUDA graph captures the same calls. Its slots form a queue of their own, since a capture may
 * neither wait for an event from outside nor query one.
 */
#include <stdlib.h>

#include "backend.h"

/* Slots are retired a few at each release, which keeps that work off the start of a pass. */
#define RETIRED_PER_RELEASE 2
/* Timing a wait costs the user's stream about 10 us, so after the first few only a sample is. */
#define ALWAYS_TIMED 128
#define ONE_TIMED_IN 8

struct cuda_slot {
    ovs_slot base; /* of size 0 for the mark that ovs_ring_begin leaves */
    struct cuda_slot *next;
    uint64_t start; /* a position */
    bool acquired, released;
    unsigned stands_for; /* how many slots its stall is counted for; 0 if it is not timed */
    CUstream user;
    uint64_t queued_ns; /* for a trace */
    CUevent wanted; /* the user reached the slot */
    CUevent ready;  /* the copy is complete */
    CUevent done;   /* the user is through with it */
};

struct slot_queue {
    uint64_t head;                     /* where the next slot starts */
    struct cuda_slot *oldest, *newest; /* not yet retired, in the order of their copies */
    struct cuda_slot *occupying;       /* the first whose user the copy stream has not waited for */
};

struct cuda_ring {
    struct frame frame;
    CUdeviceptr base;
    int mappings;
    struct slot_queue queue;
    bool is_captured;
    struct slot_queue uncaptured; /* A capture sets the queue aside here. */
    uint64_t captured_bytes;
    struct cuda_slot *retired; /* the last retired, whose `ready` the next is timed from */
    struct cuda_slot *spare;
    uint64_t acquisitions;
    unsigned seed;
    CUevent epoch; /* for a trace: it ties the GPU's clock to the host's */
    uint64_t epoch_ns;
};

static void destroy_slots(struct cuda_space *cuda, struct cuda_slot *slot) {
    while (slot) {
        struct cuda_slot *next = slot->next;
        CUevent events[] = {slot->wanted, slot->ready, slot->done};
        for (size_t i = 0; i < sizeof events / sizeof *events; i++)
            if (events[i]) CU_UNDO(cuda, cuEventDestroy_v2, events[i]);
        free(slot);
        slot = next;
    }
}

/* Leaves a slot with all its events on top of the spares. */
static ovs_status ensure_spare(struct cuda_space *cuda) {
    struct cuda_ring *ring = cuda->ring;
    if (!ring->spare && !(ring->spare = calloc(1, sizeof *ring->spare))) return out_of_heap();
    struct cuda_slot *slot = ring->spare;
    if (!slot->wanted) TRY(CU(cuda, cuEventCreate, &slot->wanted, CU_EVENT_DEFAULT));
    if (!slot->ready) TRY(CU(cuda, cuEventCreate, &slot->ready, CU_EVENT_DEFAULT));
    if (!slot->done) TRY(CU(cuda, cuEventCreate, &slot->done, CU_EVENT_DISABLE_TIMING));
    return OVS_OK;
}

/* Makes the top spare the newest slot, ready when the copy stream gets this far. */
static ovs_status append(struct cuda_space *cuda, const ovs_slot *range, uint64_t start) {
    struct cuda_ring *ring = cuda->ring;
    struct cuda_slot *slot = ring->spare;
    TRY(CU(cuda, cuEventRecord, slot->ready, cuda->copy_stream));
    ring->spare = slot->next;
    slot->base = *range;
    slot->next = NULL;
    slot->start = start;
    slot->acquired = false;
    slot->released = !range->size;
    *(ring->queue.oldest ? &ring->queue.newest->next : &ring->queue.oldest) = slot;
    ring->queue.newest = slot;
    if (!ring->queue.occupying) ring->queue.occupying = slot;
    ring->queue.head = start + range->size;
    return OVS_OK;
}

static uint64_t elapsed_ns(struct cuda_space *cuda, CUevent from, CUevent to) {
    float milliseconds = 0;
    if (cuda->driver.cuEventElapsedTime(&milliseconds, from, to) || milliseconds < 0) return 0;
    return (uint64_t)(milliseconds * 1e6);
}

/* A copy starts when the one before it ends, at the earliest. */
static void trace_slot(struct cuda_space *cuda, const struct cuda_slot *slot) {
    const struct cuda_ring *ring = cuda->ring;
    const ovs_slot *range = &slot->base;
    uint64_t ready = ring->epoch_ns + elapsed_ns(cuda, ring->epoch, slot->ready);
    uint64_t took = ready - min_u64(ready, slot->queued_ns);
    if (ring->retired) took = min_u64(took, elapsed_ns(cuda, ring->retired->ready, slot->ready));
    TRACE(&cuda->base, OVS_FETCHED, range->source, range->size, range->spilled_bytes,
          ready - took, took);
    uint64_t waited = slot->acquired ? elapsed_ns(cuda, slot->wanted, slot->ready) : 0;
    if (waited)
        TRACE(&cuda->base, OVS_STALLED, range->source, range->size, 0, ready - waited, waited);
}

/* Counts the oldest slot's times and recycles it, if the GPU is through with it. */
static bool retire_oldest(struct cuda_space *cuda) {
    struct cuda_ring *ring = cuda->ring;
    struct cuda_slot *slot = ring->queue.oldest;
    if (!slot || !slot->released || ring->is_captured) return false;
    if (cuda->driver.cuEventQuery(slot->acquired ? slot->done : slot->ready)) return false;

    ovs_counters *counters = &cuda->base.counters;
    if (slot->acquired && slot->stands_for)
        counters->stall_ns += slot->stands_for * elapsed_ns(cuda, slot->wanted, slot->ready);
    if (ring->epoch && slot->base.size) trace_slot(cuda, slot);
    if (ring->retired) {
        if (slot->base.size)
            counters->staging_ns += elapsed_ns(cuda, ring->retired->ready, slot->ready);
        ring->retired->next = ring->spare;
        ring->spare = ring->retired;
    }
    ring->queue.oldest = slot->next;
    if (ring->queue.occupying == slot) ring->queue.occupying = slot->next;
    slot->next = NULL;
    ring->retired = slot;
    return true;
}

static void tally(ovs_space *space) {
    while (retire_oldest(cuda_of(space))) continue;
}

static void unmap_ring(struct cuda_space *cuda, struct cuda_ring *ring) {
    size_t capacity = ring->frame.size;
    for (; ring->mappings; ring->mappings--)
        CU_UNDO(cuda, cuMemUnmap, ring->base + (ring->mappings - 1) * capacity, capacity);
}

static ovs_status map_ring(struct cuda_space *cuda, struct cuda_ring *ring,
                           const struct frame *frame) {
    for (; ring->mappings < 2; ring->mappings++)
        TRY(cuda_map_at(cuda, ring->base + ring->mappings * frame->size, frame));
    return OVS_OK;
}

/* Also takes a ring that is only partly open. */
static void close_ring(ovs_space *space) {
    struct cuda_space *cuda = cuda_of(space);
    struct cuda_ring *ring = cuda->ring;
    size_t capacity = ring->frame.size;
    tally(space);
    destroy_slots(cuda, ring->queue.oldest);
    destroy_slots(cuda, ring->uncaptured.oldest);
    destroy_slots(cuda, ring->retired);
    destroy_slots(cuda, ring->spare);
    if (ring->epoch) CU_UNDO(cuda, cuEventDestroy_v2, ring->epoch);
    unmap_ring(cuda, ring);
    if (ring->base) CU_UNDO(cuda, cuMemAddressFree, ring->base, 2 * capacity);
    if (ring->frame.handle) cuda_destroy(space, &ring->frame);
    free(ring);
    cuda->ring = NULL;
}

static ovs_status create_ring(struct cuda_space *cuda, struct cuda_ring *ring) {
    TRY(cuda_create(&cuda->base, &ring->frame));
    TRY(CU(cuda, cuMemAddressReserve, &ring->base, 2 * ring->frame.size, 0, 0, 0));
    return map_ring(cuda, ring, &ring->frame);
}

static ovs_status move_ring(ovs_space *space, ovs_tier tier) {
    struct cuda_space *cuda = cuda_of(space);
    struct cuda_ring *ring = cuda->ring;
    struct frame frame = {.size = ring->frame.size, .tier = tier};
    TRY(cuda_create(space, &frame));
    unmap_ring(cuda, ring);
    ovs_status status = map_ring(cuda, ring, &frame);
    if (status) unmap_ring(cuda, ring);
    for (int i = 0; status && i < UNDO_ATTEMPTS; i++)
        if (!map_ring(cuda, ring, &ring->frame)) break;
    cuda_destroy(space, status ? &frame : &ring->frame);
    if (!status) ring->frame = frame;
    return status;
}

static ovs_status mark_epoch(struct cuda_space *cuda, struct cuda_ring *ring) {
    TRY(CU(cuda, cuEventCreate, &ring->epoch, CU_EVENT_DEFAULT));
    TRY(CU(cuda, cuEventRecord, ring->epoch, cuda->copy_stream));
    TRY(CU(cuda, cuEventSynchronize, ring->epoch));
    ring->epoch_ns = now_ns();
    return OVS_OK;
}

static ovs_status open_ring(ovs_space *space, size_t capacity, uint64_t *base) {
    struct cuda_space *cuda = cuda_of(space);
    if (!(cuda->ring = calloc(1, sizeof *cuda->ring))) return out_of_heap();
    cuda->ring->frame = (struct frame){.size = capacity, .tier = OVS_FAST};
    ovs_status status = create_ring(cuda, cuda->ring);
    if (!status && ovs_is_tracing()) status = mark_epoch(cuda, cuda->ring);
    if (status) close_ring(space);
    else *base = cuda->ring->base;
    return status;
}

static ovs_status begin(ovs_space *space, void *stream, bool every_stream) {
    struct cuda_space *cuda = cuda_of(space);
    if (every_stream && cuda->ring->is_captured) return fail(OVS_BUSY, "a graph is being captured");
    retire_oldest(cuda);
    TRY(ensure_spare(cuda));
    CUevent queued = every_stream ? cuda->context_event : cuda->ring->spare->done;
    TRY(every_stream ? cuda_record_context_event(cuda) : CU(cuda, cuEventRecord, queued, stream));
    TRY(CU(cuda, cuStreamWaitEvent, cuda->copy_stream, queued, 0));
    uint64_t capacity = cuda->ring->frame.size, head = cuda->ring->queue.head;
    return append(cuda, &(ovs_slot){0}, (head + capacity - 1) / capacity * capacity);
}

static uint64_t address_of(const struct cuda_ring *ring, uint64_t position) {
    return ring->base + position % ring->frame.size;
}

/* Whether a slot that ends at `end` would overwrite this one. */
static bool in_the_way(const struct cuda_ring *ring, const struct cuda_slot *slot, uint64_t end) {
    return slot && slot->start + ring->frame.size < end;
}

static ovs_status fetch(const ovs_slot *range, ovs_slot **out) {
    struct cuda_space *cuda = cuda_of(range->space);
    struct cuda_ring *ring = cuda->ring;
    uint64_t source = range->source;
    uint64_t head = ring->queue.head;
    uint64_t start = head + (source - head) % OVS_ALIGNMENT, end = start + range->size;
    bool is_forked = ring->queue.oldest || !ring->is_captured;
    if (range->size > ring->frame.size || !is_forked) return OVS_OK;
    for (struct cuda_slot *s = ring->queue.occupying; in_the_way(ring, s, end); s = s->next)
        if (!s->released) return OVS_OK;
    TRY(ensure_spare(cuda));
    if (ring->epoch) ring->spare->queued_ns = now_ns();

    /* Copy as far as is free before waiting for the next user, so the link stays busy. */
    for (uint64_t at = start; at < end;) {
        struct cuda_slot *slot = ring->queue.occupying;
        bool blocked = in_the_way(ring, slot, end);
        uint64_t free_until = blocked ? slot->start + ring->frame.size : end;
        if (blocked && !slot->acquired) free_until = at;
        if (free_until > at) {
            TRY(CU(cuda, cuMemcpyAsync, address_of(ring, at), source + (at - start),
                   free_until - at, cuda->copy_stream));
            at = free_until;
        }
        if (!blocked) continue;
        if (slot->acquired) TRY(CU(cuda, cuStreamWaitEvent, cuda->copy_stream, slot->done, 0));
        ring->queue.occupying = slot->next;
    }
    TRY(append(cuda, range, start));
    if (ring->is_captured) ring->captured_bytes += range->spilled_bytes;
    else cuda->base.counters.staged_bytes += range->spilled_bytes;
    *out = &ring->queue.newest->base;
    return OVS_OK;
}

static ovs_status acquire(ovs_slot *base, void *stream, uint64_t *address) {
    struct cuda_slot *slot = (struct cuda_slot *)base;
    struct cuda_space *cuda = cuda_of(base->space);
    if (slot->acquired) return fail(OVS_INVALID, "a slot is acquired once");
    struct cuda_ring *ring = cuda->ring;
    if (ring->is_captured) slot->stands_for = 0;
    else if (ring->acquisitions++ < ALWAYS_TIMED || ring->epoch) slot->stands_for = 1;
    else slot->stands_for = rand_r(&ring->seed) % ONE_TIMED_IN ? 0 : ONE_TIMED_IN;
    if (slot->stands_for) TRY(CU(cuda, cuEventRecord, slot->wanted, stream));
    TRY(CU(cuda, cuStreamWaitEvent, stream, slot->ready, 0));
    slot->acquired = true;
    slot->user = stream;
    *address = address_of(ring, slot->start);
    return OVS_OK;
}

static ovs_status release(ovs_slot *base) {
    struct cuda_slot *slot = (struct cuda_slot *)base;
    struct cuda_space *cuda = cuda_of(base->space);
    if (slot->acquired) TRY(CU(cuda, cuEventRecord, slot->done, slot->user));
    slot->released = true;
    for (int i = 0; i < RETIRED_PER_RELEASE && retire_oldest(cuda); i++) continue;
    return OVS_OK;
}

static ovs_status follow_copy_stream(struct cuda_space *cuda, void *stream) {
    TRY(ensure_spare(cuda));
    TRY(CU(cuda, cuEventRecord, cuda->ring->spare->done, cuda->copy_stream));
    return CU(cuda, cuStreamWaitEvent, stream, cuda->ring->spare->done, 0);
}

static ovs_status join(ovs_space *space, void *stream) {
    struct cuda_space *cuda = cuda_of(space);
    struct slot_queue *queue = &cuda->ring->queue;
    for (struct cuda_slot *slot; (slot = queue->occupying); queue->occupying = slot->next) {
        if (!slot->released) return fail(OVS_BUSY, "the ring has unreleased slots");
        if (slot->acquired) TRY(CU(cuda, cuStreamWaitEvent, cuda->copy_stream, slot->done, 0));
    }
    return follow_copy_stream(cuda, stream);
}

static void begin_capture(ovs_space *space) {
    struct cuda_ring *ring = cuda_of(space)->ring;
    if (ring->is_captured) return;
    ring->uncaptured = ring->queue;
    ring->queue = (struct slot_queue){0};
    ring->is_captured = true;
    ring->captured_bytes = 0;
}

static ovs_status end_capture(ovs_space *space, void *stream, uint64_t *staged_bytes) {
    struct cuda_ring *ring = cuda_of(space)->ring;
    if (!ring->is_captured) return OVS_OK;
    struct slot_queue captured = ring->queue;
    ring->queue = ring->uncaptured;
    ring->uncaptured = (struct slot_queue){0};
    ring->is_captured = false;
    *staged_bytes = ring->captured_bytes;
    if (!captured.oldest) return OVS_OK;
    captured.newest->next = ring->spare;
    ring->spare = captured.oldest;
    return follow_copy_stream(cuda_of(space), stream);
}

const struct ring_backend cuda_ring_backend = {
    open_ring, close_ring, begin,         fetch,       acquire,   release,
    tally,     join,       begin_capture, end_capture, move_ring,
};
