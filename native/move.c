/* The move: prepare every destination, drain once, copy, and swap each mapping. */
#include <stdlib.h>

#include "core.h"

struct batch {
    ovs_space *space;
    struct transfer *transfers;
    size_t count;   /* transfers that hold a destination */
    size_t swapped; /* of those, how many are done; their `destination` is now the old frame */
    bool copying;
};

static ovs_status remap(struct page *page) {
    ovs_status status = OVS_OK;
    for (int attempt = 0; !page->mapped && attempt < UNDO_ATTEMPTS; attempt++) {
        status = page->buffer->space->backend->map(page);
        page->mapped = !status;
    }
    if (page->mapped) return OVS_OK;
    return fail(status, "the page at %p could not be mapped back; it keeps its contents, but must "
                        "not be used until a move of it succeeds", (void *)page->address);
}

static ovs_status prepare(struct batch *batch, const ovs_change *change) {
    ovs_space *space = batch->space;
    ovs_buffer *buffer = change->buffer;
    if (buffer->space != space || change->page >= buffer->page_count ||
        (change->tier != OVS_FAST && change->tier != OVS_SLOW))
        return fail(OVS_INVALID, "no such page or tier in this space");
    struct page *page = &buffer->pages[change->page];
    TRY(remap(page));
    if (page->frame.tier == (ovs_tier)change->tier) return OVS_OK;
    for (size_t i = 0; i < batch->count; i++)
        if (batch->transfers[i].page == page) return fail(OVS_INVALID, "a page is named twice");

    struct transfer *transfer = &batch->transfers[batch->count];
    transfer->page = page;
    TRY(frame_take(space, page->frame.size, (ovs_tier)change->tier, &transfer->destination));
    batch->count++;
    return space->backend->copier ? space->backend->copier->prepare(transfer) : OVS_OK;
}

static ovs_status swap(ovs_space *space, struct transfer *transfer) {
    struct page *page = transfer->page;
    struct frame source = page->frame;
    TRY(space->backend->unmap(page));
    page->frame = transfer->destination;
    ovs_status status = space->backend->map(page);
    if (status) {
        page->frame = source;
        page->mapped = false;
        TRY(remap(page));
        return status;
    }
    transfer->destination = source;
    ovs_counters *counters = &space->counters;
    *(source.tier == OVS_SLOW ? &counters->promoted_bytes : &counters->demoted_bytes) += source.size;
    return OVS_OK;
}

static ovs_status carry_out(struct batch *batch, const ovs_change *changes, size_t count) {
    ovs_space *space = batch->space;
    const struct copier *copier = space->backend->copier;
    for (size_t i = 0; i < count; i++) TRY(prepare(batch, &changes[i]));
    if (!batch->count) return OVS_OK;
    TRY(space->backend->drain(space));
    /* Remapping a host page costs as much as copying it, so all copies are queued first and each
     * swap overlaps the copies behind it. */
    batch->copying = copier != NULL;
    for (size_t i = 0; copier && i < batch->count; i++) TRY(copier->start(&batch->transfers[i]));
    for (; batch->swapped < batch->count; batch->swapped++) {
        struct transfer *transfer = &batch->transfers[batch->swapped];
        if (copier) TRY(copier->finish(transfer));
        TRY(swap(space, transfer));
    }
    return OVS_OK;
}

static void clean_up(struct batch *batch) {
    const struct copier *copier = batch->space->backend->copier;
    if (batch->copying && batch->swapped < batch->count) copier->settle(batch->space);
    for (size_t i = 0; i < batch->count; i++) {
        if (copier) copier->dispose(&batch->transfers[i]);
        frame_recycle(batch->space, &batch->transfers[i].destination);
    }
}

ovs_status ovs_move(ovs_space *space, const ovs_change *changes, size_t count) {
    if (!count) return OVS_OK;
    TRY(space_enter(space));
    struct batch batch = {.space = space, .transfers = calloc(count, sizeof(struct transfer))};
    ovs_status status = batch.transfers ? carry_out(&batch, changes, count) : out_of_heap();
    clean_up(&batch);
    free(batch.transfers);
    return space_leave(space, status);
}
