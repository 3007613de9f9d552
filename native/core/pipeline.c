/* The pipeline prefetches into staging slots in a ring buffer. This is the part of it that is the
 * same on every back end. */
#include "core.h"

void ring_close(ovs_space *space) {
    if (!space->counters.ring_bytes) return;
    space->backend->ring->close(space);
    refund(space, OVS_FAST, space->counters.ring_bytes);
    space->counters.ring_bytes = 0;
}

static ovs_status resize(ovs_space *space, size_t capacity, uint64_t *base) {
    if (space->slots) return fail(OVS_BUSY, "the ring has unreleased slots");
    if (space->counters.ring_bytes) TRY(space->backend->drain(space));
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
