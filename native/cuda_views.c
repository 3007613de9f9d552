/* Where a CUDA page is mapped: at its home, and in each further view of its buffer. */
#include <stdlib.h>

#include "cuda_backend.h"

struct view {
    struct view *next;
    uint64_t address;
    uint64_t readers, writers; /* a bit for each device */
};

static struct view home_of(const ovs_buffer *buffer) {
    uint64_t writers = cuda_of(buffer->space)->writers;
    return (struct view){buffer->detail, buffer->address, 0, writers};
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

static ovs_status map_in(const struct view *view, const struct page *page) {
    return map_frame(cuda_of(page->buffer->space), address_in(view, page), &page->frame, view);
}

static void undo_map_in(const struct view *view, const struct page *page) {
    CU_UNDO(cuda_of(page->buffer->space), cuMemUnmap, address_in(view, page), page->frame.size);
}

ovs_status cuda_map(const struct page *page) {
    struct view home = home_of(page->buffer);
    for (const struct view *view = &home; view; view = view->next) {
        ovs_status status = map_in(view, page);
        if (!status) continue;
        for (const struct view *done = &home; done != view; done = done->next)
            undo_map_in(done, page);
        return status;
    }
    return OVS_OK;
}

/* Once the home is unmapped there is no way back, so the views are retried. */
ovs_status cuda_unmap(const struct page *page) {
    TRY(CU(cuda_of(page->buffer->space), cuMemUnmap, page->address, page->frame.size));
    for (const struct view *view = page->buffer->detail; view; view = view->next)
        undo_map_in(view, page);
    return OVS_OK;
}

static ovs_status add_view(ovs_buffer *buffer, uint64_t address) {
    struct view *view = malloc(sizeof *view);
    if (!view) return out_of_heap();
    *view = (struct view){.next = buffer->detail, .address = address};
    for (size_t i = 0; i < buffer->page_count; i++) {
        ovs_status status = map_in(view, &buffer->pages[i]);
        if (!status) continue;
        while (i--) undo_map_in(view, &buffer->pages[i]);
        free(view);
        return status;
    }
    buffer->detail = view;
    TRACE(buffer->space, OVS_VIEW, address, buffer->size, .value = buffer->address);
    return OVS_OK;
}

ovs_status ovs_view_map(ovs_buffer *buffer, uint64_t address) {
    TRY(space_enter(buffer->space));
    return space_leave(buffer->space, add_view(buffer, address));
}

void ovs_view_note_access(ovs_buffer *buffer, uint64_t address, int device, unsigned flags) {
    uint64_t bit = (uint64_t)1 << device;
    pthread_mutex_lock(&buffer->space->lock);
    for (struct view *view = buffer->detail; view; view = view->next) {
        if (view->address != address) continue;
        view->readers = (view->readers & ~bit) | (flags == CU_MEM_ACCESS_FLAGS_PROT_READ ? bit : 0);
        view->writers =
            (view->writers & ~bit) | (flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ? bit : 0);
    }
    pthread_mutex_unlock(&buffer->space->lock);
}

void ovs_view_note_unmapped(ovs_buffer *buffer, uint64_t address) {
    pthread_mutex_lock(&buffer->space->lock);
    for (struct view *view = buffer->detail, *before = NULL; view; view = (before = view)->next) {
        if (view->address != address) continue;
        if (before) before->next = view->next;
        else buffer->detail = view->next;
        free(view);
        break;
    }
    pthread_mutex_unlock(&buffer->space->lock);
}

static ovs_status admit_peer(struct cuda_space *cuda, int device) {
    struct view peer = {.writers = (uint64_t)1 << device};
    if (cuda->writers & peer.writers) return OVS_OK;
    await_queued_copies(&cuda->base);
    for (ovs_buffer *buffer = cuda->base.buffers; buffer; buffer = buffer->next)
        TRY(set_access(cuda, buffer->address, buffer->size, &peer));
    cuda->writers |= peer.writers;
    return OVS_OK;
}

ovs_status ovs_admit_peer(ovs_space *space, int device) {
    TRY(space_enter(space));
    return space_leave(space, admit_peer(cuda_of(space), device));
}
