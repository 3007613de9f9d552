/* The pipeline prefetches into staging slots in a ring buffer. This is the part of it that is the
 * same on every back end. */
#include "core.h"

static uint64_t capacity_of(const ovs_space *space) {
    return space->counters.ring_bytes + space->evicted_ring_bytes;
}

static void refund_ring(ovs_space *space) {
    refund(space, space->evicted_ring_bytes ? OVS_SLOW : OVS_FAST, capacity_of(space));
    space->counters.ring_bytes = space->evicted_ring_bytes = 0;
}

void ring_close(ovs_space *space) {
    if (!capacity_of(space)) return;
    space->backend->ring->close(space);
    refund_ring(space);
}

static ovs_status resize(ovs_space *space, size_t capacity, uint64_t *base) {
    if (space->slots) return fail(OVS_BUSY, "the ring has unreleased slots");
    if (capacity_of(space)) TRY(space->backend->drain(space));
    ring_close(space);
    *base = 0;
    if (!capacity) return OVS_OK;
    TRY(charge(space, OVS_FAST, capacity));
    ovs_status status = space->backend->ring->open(space, capacity, base);
    if (status) refund(space, OVS_FAST, capacity);
    else space->counters.ring_bytes = capacity;
    return status;
}

ovs_status ovs_ring_resize(ovs_space *space, uint64_t capacity, uint64_t *base) {
    if (capacity % OVS_GRANULE) return fail(OVS_INVALID, "the ring must be a multiple of 2 MiB");
    TRY(space_enter(space));
    return space_leave(space, resize(space, capacity, base));
}

ovs_status ovs_ring_begin(ovs_space *space, void *stream, bool every_stream) {
    TRY(space_enter(space));
    if (!space->counters.ring_bytes) return space_leave(space, OVS_OK);
    return space_leave(space, space->backend->ring->begin(space, stream, every_stream));
}

static bool has_streams(const ovs_space *space) {
    return space->counters.ring_bytes && space->backend->ring->join;
}

ovs_status ovs_ring_join(ovs_space *space, void *stream) {
    TRY(space_enter(space));
    return space_leave(space, has_streams(space) ? space->backend->ring->join(space, stream) : 0);
}

ovs_status ovs_ring_begin_capture(ovs_space *space) {
    TRY(space_enter(space));
    if (space->slots) return space_leave(space, fail(OVS_BUSY, "the ring has unreleased slots"));
    if (has_streams(space)) space->backend->ring->begin_capture(space);
    return space_leave(space, OVS_OK);
}

ovs_status ovs_ring_end_capture(ovs_space *space, void *stream, uint64_t *staged_bytes) {
    *staged_bytes = 0;
    TRY(space_enter(space));
    if (space->slots) return space_leave(space, fail(OVS_BUSY, "the ring has unreleased slots"));
    if (!has_streams(space)) return space_leave(space, OVS_OK);
    return space_leave(space, space->backend->ring->end_capture(space, stream, staged_bytes));
}

static ovs_status move(ovs_space *space, ovs_tier tier) {
    uint64_t capacity = capacity_of(space);
    uint64_t *there = tier == OVS_FAST ? &space->counters.ring_bytes : &space->evicted_ring_bytes;
    if (*there == capacity) return OVS_OK;
    if (!space->backend->ring->move) return fail(OVS_INVALID, "this ring has no pages to move");
    if (space->slots) return fail(OVS_BUSY, "the ring has unreleased slots");
    TRY(space->backend->drain(space));
    TRY(charge(space, tier, capacity));
    ovs_status status = space->backend->ring->move(space, tier);
    if (status) {
        refund(space, tier, capacity);
        return status;
    }
    refund_ring(space);
    *there = capacity;
    return OVS_OK;
}

ovs_status ovs_ring_move(ovs_space *space, int32_t tier) {
    TRY(space_enter(space));
    return space_leave(space, move(space, tier == OVS_FAST ? OVS_FAST : OVS_SLOW));
}

static uint64_t spilled_bytes(const ovs_buffer *buffer, uint64_t offset, uint64_t size) {
    uint64_t total = 0, end = offset + size;
    for (uint64_t at = offset, next; at < end; at = next) {
        size_t page = at / buffer->page_size;
        next = min_u64(end, (page + 1) * buffer->page_size);
        if (buffer->pages[page].frame.tier == OVS_SLOW) total += next - at;
    }
    return total;
}

static ovs_status fetch(ovs_slot range, ovs_slot **out) {
    ovs_space *space = range.space;
    ovs_buffer *buffer = range.buffer;
    *out = NULL;
    TRY(space_enter(space));
    if (!space->counters.ring_bytes) return space_leave(space, OVS_OK);
    if (buffer) range.spilled_bytes = spilled_bytes(buffer, range.offset, range.size);
    ovs_range_push("overspill: fetch");
    ovs_status status = space->backend->ring->fetch(&range, out);
    ovs_range_pop();
    if (*out) space->slots++;
    if (*out && buffer) buffer->slots++;
    return space_leave(space, status);
}

ovs_status ovs_ring_fetch(ovs_buffer *buffer, uint64_t offset, uint64_t size, ovs_slot **out) {
    *out = NULL;
    if (!buffer) return fail(OVS_INVALID, "the buffer to stage was freed");
    if (!size || offset > buffer->size || size > buffer->size - offset)
        return fail(OVS_INVALID, "the range to stage is empty or outside its buffer");
    return fetch((ovs_slot){buffer->space, buffer->address + offset, size, 0, buffer, offset}, out);
}

ovs_status ovs_ring_fetch_at(ovs_space *space, uint64_t address, uint64_t size,
                             uint64_t spilled_bytes, ovs_slot **out) {
    return fetch((ovs_slot){space, address, size, spilled_bytes, NULL, 0}, out);
}

ovs_status ovs_ring_acquire(ovs_slot *slot, void *stream, uint64_t *address) {
    if (!slot) return fail(OVS_INVALID, "the slot was released");
    ovs_space *space = slot->space;
    TRY(space_enter(space));
    ovs_range_push("overspill: wait for a slot");
    ovs_status status = space->backend->ring->acquire(slot, stream, address);
    ovs_range_pop();
    return space_leave(space, status);
}

ovs_status ovs_ring_release(ovs_slot **handle) {
    ovs_slot *slot = *handle;
    if (!slot) return OVS_OK;
    ovs_buffer *buffer = slot->buffer;
    ovs_space *space = slot->space;
    TRY(space_enter(space));
    ovs_status status = space->backend->ring->release(slot);
    if (!status) {
        if (buffer) buffer->slots--;
        space->slots--;
        *handle = NULL;
    }
    return space_leave(space, status);
}

ovs_status ovs_ring_settle(ovs_space *space) {
    TRY(space_enter(space));
    if (space->counters.ring_bytes && space->backend->copier) space->backend->copier->settle(space);
    return space_leave(space, OVS_OK);
}
