/* This file reserves addresses and creates physical pages with CUDA's virtual memory management
 * (VMM) calls. Each page has its own handle, since part of a handle cannot be mapped. */
#include <stdlib.h>

#include "backend.h"

ovs_status cuda_reserve(ovs_buffer *buffer) {
    CUdeviceptr address;
    size_t margin = buffer->margin = buffer->space->margin, size = buffer->capacity + 2 * margin;
    TRY(CU(cuda_of(buffer->space), cuMemAddressReserve, &address, size, 0, 0, 0));
    buffer->address = address + margin;
    return OVS_OK;
}

void cuda_unreserve(ovs_buffer *buffer) {
    struct cuda_space *cuda = cuda_of(buffer->space);
    size_t margin = buffer->margin;
    for (size_t i = 0; i < buffer->page_count; i++) free(buffer->pages[i].digest);
    cuda_remove_aliases(buffer);
    CU_UNDO(cuda, cuMemAddressFree, buffer->address - margin, buffer->capacity + 2 * margin);
    if (buffer->mirror) CU_UNDO(cuda, cuMemAddressFree, buffer->mirror, buffer->capacity);
}

static ovs_status open_window(struct cuda_space *cuda, const struct frame *frame, uint64_t *out) {
    CUdeviceptr window;
    TRY(CU(cuda, cuMemAddressReserve, &window, frame->size, 0, 0, 0));
    ovs_status status = cuda_map_at(cuda, window, frame);
    if (!status) *out = window;
    else CU_UNDO(cuda, cuMemAddressFree, window, frame->size);
    return status;
}

static void close_window(struct cuda_space *cuda, uint64_t window, size_t size) {
    if (!window) return;
    CU_UNDO(cuda, cuMemUnmap, window, size);
    CU_UNDO(cuda, cuMemAddressFree, window, size);
}

ovs_status cuda_create(ovs_space *space, struct frame *frame) {
    struct cuda_space *cuda = cuda_of(space);
    CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .location = cuda->location[frame->tier],
    };
    CUmemGenericAllocationHandle handle = 0;
    CUresult result = cuda->driver.cuMemCreate(&handle, frame->size, &properties, 0);
    frame->handle = handle;
    if (!result && frame->tier == OVS_SLOW && space->keeps_windows)
        open_window(cuda, frame, &frame->window); /* If this fails, each move opens one. */
    if (result != CUDA_ERROR_OUT_OF_MEMORY) return cuda_check(cuda, "cuMemCreate", result);
    return frame->tier == OVS_FAST ? fail(OVS_NO_FAST, "the GPU is out of memory")
                                   : fail(OVS_NO_SLOW, "the driver could not pin more host RAM");
}

void cuda_destroy(ovs_space *space, const struct frame *frame) {
    close_window(cuda_of(space), frame->window, frame->size);
    CU_UNDO(cuda_of(space), cuMemRelease, frame->handle);
}

static struct cuda_space *owner(const struct page *page) { return cuda_of(page->buffer->space); }

static ovs_status prepare(struct transfer *transfer) {
    struct cuda_space *cuda = owner(transfer->page);
    CUevent copied;
    TRY(CU(cuda, cuEventCreate, &copied, CU_EVENT_DISABLE_TIMING));
    transfer->copied = copied;
    if (transfer->swaps_first || transfer->destination.window) return OVS_OK;
    return open_window(cuda, &transfer->destination, &transfer->window);
}

static ovs_status start(struct transfer *transfer) {
    const struct page *page = transfer->page;
    struct cuda_space *cuda = owner(page);
    uint64_t window = transfer->window ? transfer->window : transfer->destination.window;
    uint64_t to = transfer->swaps_first ? page->address : window;
    uint64_t from = transfer->swaps_first ? window : page->address;
    TRY(CU(cuda, cuMemcpyAsync, to, from, page->frame.size, cuda->copies));
    return transfer->may_queue ? OVS_OK : CU(cuda, cuEventRecord, transfer->copied, cuda->copies);
}

static ovs_status finish(struct transfer *transfer) {
    struct cuda_space *cuda = owner(transfer->page);
    if (transfer->may_queue) return CU(cuda, cuStreamSynchronize, cuda->copies);
    return CU(cuda, cuEventSynchronize, transfer->copied);
}

static bool fence(struct transfer *transfer) {
    struct cuda_space *cuda = owner(transfer->page);
    return cuda->driver.cuCtxWaitEvent &&
           !cuda->driver.cuEventRecord(transfer->copied, cuda->copies) &&
           !cuda->driver.cuCtxWaitEvent(cuda->context, transfer->copied);
}

static void settle(ovs_space *space) {
    struct cuda_space *cuda = cuda_of(space);
    CU_UNDO(cuda, cuStreamSynchronize, cuda->copies);
}

/* Free a transfer's resources, even if it is only partly prepared. */
static void dispose(struct transfer *transfer) {
    struct cuda_space *cuda = owner(transfer->page);
    if (transfer->copied) CU_UNDO(cuda, cuEventDestroy_v2, transfer->copied);
    close_window(cuda, transfer->window, transfer->destination.size);
}

const struct copier cuda_copier = {prepare, start,   finish,       fence,
                                   settle,  dispose, cuda_quiesce, cuda_digest};
