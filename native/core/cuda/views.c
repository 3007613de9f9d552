/* This file maps a CUDA page at its buffer's own address, and in each further view of the
 * buffer. */
#include <stdlib.h>

#include "backend.h"

struct view {
    struct view *next;
    uint64_t address;
    uint64_t readers, writers; /* Each has a bit for each device. */
    const ovs_buffer *slots;   /* For an alias, this is the buffer in whose addresses it lies. */
    size_t first, end;         /* An alias maps only this range of pages. */
};

static struct view primary_view(const ovs_buffer *buffer) {
    uint64_t writers = cuda_of(buffer->space)->writers;
    return (struct view){buffer->backend_data, buffer->address, .writers = writers};
}

static ovs_status set_access(struct cuda_space *cuda, uint64_t address, size_t size,
                             const struct view *view) {
    CUmemAccessDesc access[OVS_MOST_DEVICES];
    size_t count = 0;
    for (int device = 0; device < OVS_MOST_DEVICES; device++) {
        bool writes = view->writers >> device & 1, reads = view->readers >> device & 1;
        if (!writes && !reads) continue;
        access[count++] = (CUmemAccessDesc){
            {CU_MEM_LOCATION_TYPE_DEVICE, device},
            writes ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ,
        };
    }
    return count ? CU(cuda, cuMemSetAccess, address, size, access, count) : OVS_OK;
}

static ovs_status map_frame(struct cuda_space *cuda, uint64_t address, const struct frame *frame,
                            const struct view *view) {
    TRY(CU(cuda, cuMemMap, address, frame->size, 0, frame->handle, 0));
    ovs_status status = set_access(cuda, address, frame->size, view);
    if (status) CU_UNDO(cuda, cuMemUnmap, address, frame->size);
    return status;
}

ovs_status cuda_map_at(struct cuda_space *cuda, uint64_t address, const struct frame *frame) {
    return map_frame(cuda, address, frame, &(struct view){.writers = (uint64_t)1 << cuda->device});
}

static uint64_t address_in(const struct view *view, const struct page *page) {
    return view->address + (page->address - page->buffer->address);
}

static bool maps_page(const struct view *view, const struct page *page) {
    size_t index = (size_t)(page - page->buffer->pages);
    return !view->slots || (view->first <= index && index < view->end);
}

static ovs_status map_in(const struct view *view, const struct page *page) {
    if (!maps_page(view, page)) return OVS_OK;
    return map_frame(cuda_of(page->buffer->space), address_in(view, page), &page->frame, view);
}

static void undo_map_in(const struct view *view, const struct page *page) {
    if (!maps_page(view, page)) return;
    CU_UNDO(cuda_of(page->buffer->space), cuMemUnmap, address_in(view, page), page->frame.size);
}

ovs_status cuda_map(const struct page *page) {
    struct view backing = primary_view(page->buffer);
    for (const struct view *view = &backing; view; view = view->next) {
        ovs_status status = map_in(view, page);
        if (!status) continue;
        for (const struct view *done = &backing; done != view; done = done->next)
            undo_map_in(done, page);
        return status;
    }
    return OVS_OK;
}

/* Once the primary mapping is gone there is no way back, so unmapping the views is retried. */
ovs_status cuda_unmap(const struct page *page) {
    TRY(CU(cuda_of(page->buffer->space), cuMemUnmap, page->address, page->frame.size));
    for (const struct view *view = page->buffer->backend_data; view; view = view->next)
        undo_map_in(view, page);
    return OVS_OK;
}

static ovs_status add_view(ovs_buffer *buffer, struct view wanted) {
    struct view *view = malloc(sizeof *view);
    if (!view) return out_of_heap();
    *view = wanted;
    view->next = buffer->backend_data;
    for (size_t i = 0; i < buffer->page_count; i++) {
        ovs_status status = map_in(view, &buffer->pages[i]);
        if (!status) continue;
        while (i--) undo_map_in(view, &buffer->pages[i]);
        free(view);
        return status;
    }
    buffer->backend_data = view;
    return OVS_OK;
}

ovs_status ovs_view_map(ovs_buffer *buffer, uint64_t address) {
    TRY(space_enter(buffer->space));
    ovs_status status = add_view(buffer, (struct view){.address = address});
    if (!status) TRACE(buffer->space, OVS_VIEW, address, buffer->size, .value = buffer->address);
    return space_leave(buffer->space, status);
}

static ovs_status add_alias(ovs_buffer *slots, ovs_buffer *backing, ovs_piece piece) {
    size_t first = piece.offset / backing->page_size;
    size_t end = (piece.offset + piece.size - 1) / backing->page_size + 1;
    uint64_t start = piece.address - piece.offset, writers = cuda_of(backing->space)->writers;
    return add_view(backing, (struct view){NULL, start, 0, writers, slots, first, end});
}

static void remove_aliases(ovs_buffer *backing, const ovs_buffer *removed) {
    for (struct view *view = backing->backend_data, *before = NULL, *next; view; view = next) {
        next = view->next;
        if (!view->slots || (backing != removed && view->slots != removed)) {
            before = view;
            continue;
        }
        for (size_t i = view->first; i < view->end; i++)
            if (backing->pages[i].mapped) undo_map_in(view, &backing->pages[i]);
        if (view->slots == backing) TRACE(backing->space, OVS_FREED, .address = view->address);
        if (before) before->next = next;
        else backing->backend_data = next;
        free(view);
    }
}

static bool has_room(const ovs_buffer *slots, ovs_piece piece, uint64_t around) {
    return piece.size && piece.address >= slots->address && around <= slots->margin &&
           piece.address + piece.size + around <= slots->address + slots->size + slots->margin &&
           !((piece.address - slots->address - piece.offset) % OVS_GRANULE);
}

ovs_status ovs_map_in_margin(ovs_buffer *buffer, uint64_t address) {
    ovs_piece whole = {address, .size = buffer->size};
    if (!has_room(buffer, whole, 0)) return fail(OVS_INVALID, "that is not in the buffer's margin");
    TRY(space_enter(buffer->space));
    /* A trace sees a buffer with no pages, so that its uses are not taken for the program's. */
    TRACE(buffer->space, OVS_BUFFER, address, buffer->size, .value = buffer->page_size);
    return space_leave(buffer->space, add_alias(buffer, buffer, whole));
}

/* Copy a piece back page by page, since the driver classifies a copy by its first byte. */
static ovs_status write_back(ovs_buffer *backing, ovs_piece piece) {
    struct cuda_space *cuda = cuda_of(backing->space);
    uint64_t start = piece.address - piece.offset, end = piece.offset + piece.owned;
    for (uint64_t offset = piece.offset, size; offset < end; offset += size) {
        size = min_u64(end - offset, backing->page_size - offset % backing->page_size);
        TRY(CU(cuda, cuMemcpyAsync, backing->address + offset, start + offset, size,
               cuda->copy_stream));
    }
    return CU(cuda, cuStreamSynchronize, cuda->copy_stream);
}

static ovs_status replace_pages(ovs_buffer *slots, ovs_buffer *backing, const ovs_piece *pieces,
                                size_t count) {
    ovs_status status = OVS_OK;
    for (size_t i = 0; !status && i < slots->page_count; i++)
        if (!(status = cuda_unmap(&slots->pages[i]))) slots->pages[i].mapped = false;
    for (size_t i = 0; !status && i < count; i++) status = add_alias(slots, backing, pieces[i]);
    if (status) remove_aliases(backing, slots);
    for (size_t i = 0; i < slots->page_count; i++) {
        if (status) page_remap(&slots->pages[i]);
        else frame_destroy(slots->space, &slots->pages[i].frame);
    }
    if (status) return status;
    slots->page_count = slots->size = 0;
    TRACE(slots->space, OVS_FREED, .address = slots->address);
    return OVS_OK;
}

ovs_status ovs_alias(ovs_buffer *slots, ovs_buffer *backing, const ovs_piece *pieces, size_t count,
                     const ovs_threads *threads) {
    ovs_space *space = slots->space;
    for (const ovs_piece *piece = pieces; piece < pieces + count; piece++)
        if (backing->space != space || piece->offset + piece->size > backing->size ||
            piece->owned > piece->size || !has_room(slots, *piece, backing->page_size))
            return fail(OVS_INVALID, "those pages cannot be mapped there");
    TRY(space_enter(space));
    ovs_status status = cuda_quiesce(space, threads);
    for (size_t i = 0; !status && i < count; i++) status = write_back(backing, pieces[i]);
    if (status) cuda_copier.settle(space);
    return space_leave(space, status ? status : replace_pages(slots, backing, pieces, count));
}

void cuda_remove_aliases(ovs_buffer *buffer) {
    remove_aliases(buffer, buffer);
    if (!buffer->margin) return;
    for (ovs_buffer *backing = buffer->space->buffers; backing; backing = backing->next)
        remove_aliases(backing, buffer);
}

void ovs_view_note_access(ovs_buffer *buffer, uint64_t address, int device, unsigned flags) {
    uint64_t bit = (uint64_t)1 << device;
    pthread_mutex_lock(&buffer->space->lock);
    for (struct view *view = buffer->backend_data; view; view = view->next) {
        if (view->address != address) continue;
        view->readers = (view->readers & ~bit) | (flags == CU_MEM_ACCESS_FLAGS_PROT_READ ? bit : 0);
        view->writers =
            (view->writers & ~bit) | (flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ? bit : 0);
    }
    pthread_mutex_unlock(&buffer->space->lock);
}

void ovs_view_note_unmapped(ovs_buffer *buffer, uint64_t address) {
    pthread_mutex_lock(&buffer->space->lock);
    for (struct view *view = buffer->backend_data, *before = NULL; view;
         view = (before = view)->next) {
        if (view->address != address) continue;
        if (before) before->next = view->next;
        else buffer->backend_data = view->next;
        free(view);
        break;
    }
    pthread_mutex_unlock(&buffer->space->lock);
}

static ovs_status grant_peer_access(struct cuda_space *cuda, int device) {
    struct view peer = {.writers = (uint64_t)1 << device};
    if (cuda->writers & peer.writers) return OVS_OK;
    await_queued_copies(&cuda->base);
    for (ovs_buffer *buffer = cuda->base.buffers; buffer; buffer = buffer->next)
        TRY(set_access(cuda, buffer->address, buffer->size, &peer));
    cuda->writers |= peer.writers;
    return OVS_OK;
}

ovs_status ovs_enable_peer_access(ovs_space *space, int device) {
    TRY(space_enter(space));
    return space_leave(space, grant_peer_access(cuda_of(space), device));
}
