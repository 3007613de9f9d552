/* Buffers: an address range for life, and its row of the page table. */
#include <stdlib.h>

#include "core.h"

/* Also takes a buffer of which only the first `page_count` pages were made. */
void buffer_destroy(ovs_buffer *buffer) {
    ovs_space *space = buffer->space;
    for (size_t i = 0; i < buffer->page_count; i++) {
        struct page *page = &buffer->pages[i];
        for (int attempt = 0; page->mapped && attempt < UNDO_ATTEMPTS; attempt++)
            page->mapped = space->backend->unmap(page) != OVS_OK;
        frame_destroy(space, &page->frame);
    }
    space->backend->unreserve(buffer);
    *(buffer->previous ? &buffer->previous->next : &space->buffers) = buffer->next;
    if (buffer->next) buffer->next->previous = buffer->previous;
    free(buffer);
}

static ovs_status add_pages(ovs_buffer *buffer, uint64_t fast_bytes) {
    ovs_space *space = buffer->space;
    for (size_t offset = 0; offset < buffer->size; offset += buffer->page_size) {
        struct page *page = &buffer->pages[buffer->page_count];
        *page = (struct page){.buffer = buffer, .address = buffer->address + offset};
        TRY(frame_take(space, min_u64(buffer->page_size, buffer->size - offset),
                       offset < fast_bytes ? OVS_FAST : OVS_SLOW, &page->frame));
        buffer->page_count++;
        TRY(space->backend->map(page));
        page->mapped = true;
    }
    return OVS_OK;
}

static ovs_status alloc(ovs_space *space, size_t size, size_t page_size, uint64_t fast_bytes,
                        ovs_buffer **out) {
    size_t pages = (size - 1) / page_size + 1;
    ovs_buffer *buffer = calloc(1, sizeof *buffer + pages * sizeof(struct page));
    if (!buffer) return out_of_heap();
    buffer->space = space;
    buffer->size = size;
    buffer->page_size = page_size;
    ovs_status status = space->backend->reserve(buffer);
    if (status) {
        free(buffer);
        return status;
    }
    buffer->next = space->buffers;
    if (buffer->next) buffer->next->previous = buffer;
    space->buffers = buffer;

    status = add_pages(buffer, fast_bytes);
    if (status) buffer_destroy(buffer);
    else *out = buffer;
    return status;
}

ovs_status ovs_alloc(ovs_space *space, uint64_t size, uint64_t page_size, uint64_t fast_bytes,
                     ovs_buffer **out) {
    if (!size || !page_size || size % OVS_GRANULE || page_size % OVS_GRANULE)
        return fail(OVS_INVALID, "a buffer and its pages must be multiples of 2 MiB");
    TRY(space_enter(space));
    return space_leave(space, alloc(space, size, page_size, fast_bytes, out));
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

ovs_status ovs_discard(ovs_buffer **handle) { return free_buffer(handle, false); }

uint64_t ovs_address(const ovs_buffer *buffer) { return buffer->address; }

ovs_status ovs_trim(ovs_buffer *buffer) {
    ovs_space *space = buffer->space;
    if (!space->backend->trim) return OVS_OK;
    TRY(space_enter(space));
    return space_leave(space, space->backend->trim(buffer));
}
