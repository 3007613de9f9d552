/* This file copies a page on the copy stream when it is evicted or promoted. The frame that is not
 * mapped at the page's address is reached through a copy window. */
#include "backend.h"

static struct cuda_space *owner(const struct page *page) { return cuda_of(page->buffer->space); }

static ovs_status prepare(struct transfer *transfer) {
    struct cuda_space *cuda = owner(transfer->page);
    CUevent copied;
    TRY(CU(cuda, cuEventCreate, &copied, CU_EVENT_DISABLE_TIMING));
    transfer->copied = copied;
    if (transfer->swaps_first || transfer->destination.window) return OVS_OK;
    return cuda_open_window(cuda, &transfer->destination, &transfer->window);
}

static ovs_status start(struct transfer *transfer) {
    const struct page *page = transfer->page;
    struct cuda_space *cuda = owner(page);
    uint64_t window = transfer->window ? transfer->window : transfer->destination.window;
    uint64_t to = transfer->swaps_first ? page->address : window;
    uint64_t from = transfer->swaps_first ? window : page->address;
    TRY(CU(cuda, cuMemcpyAsync, to, from, page->frame.size, cuda->copy_stream));
    if (transfer->may_queue) return OVS_OK;
    return CU(cuda, cuEventRecord, transfer->copied, cuda->copy_stream);
}

static ovs_status finish(struct transfer *transfer) {
    struct cuda_space *cuda = owner(transfer->page);
    if (transfer->may_queue) return CU(cuda, cuStreamSynchronize, cuda->copy_stream);
    return CU(cuda, cuEventSynchronize, transfer->copied);
}

static bool fence(struct transfer *transfer) {
    struct cuda_space *cuda = owner(transfer->page);
    return cuda->driver.cuCtxWaitEvent &&
           !cuda->driver.cuEventRecord(transfer->copied, cuda->copy_stream) &&
           !cuda->driver.cuCtxWaitEvent(cuda->context, transfer->copied);
}

static void settle(ovs_space *space) {
    struct cuda_space *cuda = cuda_of(space);
    CU_UNDO(cuda, cuStreamSynchronize, cuda->copy_stream);
}

/* Free a transfer's resources, even if it is only partly prepared. */
static void dispose(struct transfer *transfer) {
    struct cuda_space *cuda = owner(transfer->page);
    if (transfer->copied) CU_UNDO(cuda, cuEventDestroy_v2, transfer->copied);
    cuda_close_window(cuda, transfer->window, transfer->destination.size);
}

const struct copier cuda_copier = {
    .prepare = prepare,
    .start = start,
    .finish = finish,
    .fence = fence,
    .settle = settle,
    .dispose = dispose,
    .quiesce = cuda_quiesce,
    .digest = cuda_digest,
};
