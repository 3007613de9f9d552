/* This file creates, grows and frees buffers. Each is an address range and its page table. */
#include <stdlib.h>

#include "core.h"

void buffer_destroy(ovs_buffer *buffer) {
    ovs_space *space = buffer->space;
    for (size_t i = 0; i < buffer->page_count; i++) {
        struct page *page = &buffer->pages[i];
        for (int attempt = 0; page->mapped && attempt < UNDO_ATTEMPTS; attempt++)
            page->mapped = space->backend->unmap(page) != OVS_OK;
        if (page->is_mirrored) space->backend->unmirror(page);
        if (page->host_copy.size) frame_destroy(space, &page->host_copy);
        frame_destroy(space, &page->frame);
        free(page->digest);
    }
    TRACE(space, OVS_FREED, .address = buffer->address);
    space->backend->unreserve(buffer);
    *(buffer->previous ? &buffer->previous->next : &space->buffers) = buffer->next;
    if (buffer->next) buffer->next->previous = buffer->previous;
    free(buffer);
}

static ovs_status add_page(ovs_buffer *buffer, ovs_tier tier) {
    ovs_space *space = buffer->space;
    struct page *page = &buffer->pages[buffer->page_count];
    *page = (struct page){.buffer = buffer, .address = buffer->address + buffer->size};
    TRY(frame_take(space, min_u64(buffer->page_size, buffer->capacity - buffer->size), tier,
                   &page->frame));
    ovs_status status = space->backend->map(page);
    if (status) {
        frame_destroy(space, &page->frame);
        return status;
    }
    page->mapped = true;
    buffer->page_count++;
    buffer->size += page->frame.size;
    TRACE(space, OVS_BORN, page->address, page->frame.size, .value = tier);
    return OVS_OK;
}

static ovs_status grow(ovs_buffer *buffer, size_t size, uint64_t fast_bytes) {
    const struct backend *backend = buffer->space->backend;
    if (backend->extend && size > buffer->size) TRY(backend->extend(buffer, size));
    while (buffer->size < size)
        TRY(add_page(buffer, buffer->size < fast_bytes ? OVS_FAST : OVS_SLOW));
    return OVS_OK;
}

static ovs_status alloc(ovs_space *space, size_t capacity, size_t page_size, size_t size,
                        uint64_t fast_bytes, ovs_buffer **out) {
    if (!capacity || !page_size || capacity % OVS_GRANULE || page_size % OVS_GRANULE)
        return fail(OVS_INVALID, "a buffer and its pages must be multiples of 2 MiB");
    size_t pages = (capacity - 1) / page_size + 1;
    ovs_buffer *buffer = calloc(1, sizeof *buffer + pages * sizeof(struct page));
    if (!buffer) return out_of_heap();
    buffer->space = space;
    buffer->capacity = capacity;
    buffer->page_size = page_size;
    ovs_status status = space->backend->reserve(buffer);
    if (status) {
        free(buffer);
        return status;
    }
    buffer->next = space->buffers;
    if (buffer->next) buffer->next->previous = buffer;
    space->buffers = buffer;
    TRACE(space, OVS_BUFFER, buffer->address, capacity, .value = page_size);

    status = grow(buffer, size, fast_bytes);
    if (status) buffer_destroy(buffer);
    else *out = buffer;
    return status;
}

ovs_status ovs_alloc(ovs_space *space, uint64_t size, uint64_t page_size, uint64_t fast_bytes,
                     ovs_buffer **out) {
    TRY(space_enter(space));
    return space_leave(space, alloc(space, size, page_size, size, fast_bytes, out));
}

ovs_status ovs_reserve(ovs_space *space, uint64_t capacity, uint64_t page_size, ovs_buffer **out) {
    TRY(space_enter(space));
    return space_leave(space, alloc(space, capacity, page_size, 0, 0, out));
}

ovs_status ovs_grow(ovs_buffer *buffer, uint64_t size, uint64_t fast_bytes) {
    if (size % buffer->page_size && size != buffer->capacity)
        return fail(OVS_INVALID, "a buffer grows by whole pages");
    if (size > buffer->capacity) return fail(OVS_NO_SLOW, "the buffer has used all its addresses");
    TRY(space_enter(buffer->space));
    return space_leave(buffer->space, grow(buffer, size, fast_bytes));
}

static ovs_status free_buffer(ovs_buffer **handle, bool drain) {
    ovs_buffer *buffer = *handle;
    if (!buffer) return OVS_OK;
    ovs_space *space = buffer->space;
    TRY(space_enter(space));
    ovs_status status = OVS_OK;
    if (buffer->slots) status = fail(OVS_BUSY, "the buffer is being staged");
    else if (drain) status = space->backend->drain(space);
    if (!status) {
        buffer_destroy(buffer);
        *handle = NULL;
    }
    return space_leave(space, status);
}

ovs_status ovs_free(ovs_buffer **handle) { return free_buffer(handle, true); }

ovs_status ovs_free_without_drain(ovs_buffer **handle) { return free_buffer(handle, false); }

uint64_t ovs_address(const ovs_buffer *buffer) { return buffer->address; }

ovs_status ovs_trim(ovs_buffer *buffer) {
    ovs_space *space = buffer->space;
    if (!space->backend->trim) return OVS_OK;
    TRY(space_enter(space));
    return space_leave(space, space->backend->trim(buffer));
}
