/* This file hands out physical memory within the budget and the host limit. It keeps emptied host
 * pages in a pool, because pinning new ones is slow. */
#include <inttypes.h>
#include <stdlib.h>

#include "core.h"

struct pooled {
    struct frame frame;
    struct pooled *next;
};

static uint64_t *used(ovs_space *space, ovs_tier tier) {
    return tier == OVS_FAST ? &space->counters.fast_bytes : &space->counters.slow_bytes;
}

static bool fits(ovs_space *space, ovs_tier tier, size_t size) {
    return size <= space->limit[tier] - min_u64(space->limit[tier], *used(space, tier));
}

ovs_status charge(ovs_space *space, ovs_tier tier, size_t size) {
    if (!fits(space, tier, size))
        return fail(tier == OVS_FAST ? OVS_NO_FAST : OVS_NO_SLOW,
                    "%zu more bytes do not fit the %s of %" PRIu64 ", with %" PRIu64 " in use",
                    size, tier == OVS_FAST ? "budget" : "host limit", space->limit[tier],
                    *used(space, tier));
    *used(space, tier) += size;
    ovs_counters *counters = &space->counters;
    if (counters->fast_bytes > counters->peak_fast_bytes)
        counters->peak_fast_bytes = counters->fast_bytes;
    return OVS_OK;
}

void refund(ovs_space *space, ovs_tier tier, size_t size) { *used(space, tier) -= size; }

static ovs_status frame_create(ovs_space *space, size_t size, ovs_tier tier, struct frame *out) {
    TRY(charge(space, tier, size));
    *out = (struct frame){.size = size, .tier = tier};
    ovs_status status = space->backend->create(space, out);
    if (status) refund(space, tier, size);
    return status;
}

void frame_destroy(ovs_space *space, const struct frame *frame) {
    space->backend->destroy(space, frame);
    refund(space, frame->tier, frame->size);
}

static struct frame pool_remove(ovs_space *space, struct pooled **link) {
    await_queued_copies(space);
    struct pooled *node = *link;
    struct frame frame = node->frame;
    *link = node->next;
    free(node);
    space->counters.pool_bytes -= frame.size;
    return frame;
}

static void pool_destroy_one(ovs_space *space) {
    struct frame frame = pool_remove(space, &space->pool);
    frame_destroy(space, &frame);
}

ovs_status frame_take(ovs_space *space, size_t size, ovs_tier tier, struct frame *out) {
    if (tier == OVS_SLOW) {
        for (struct pooled **link = &space->pool; *link; link = &(*link)->next) {
            if ((*link)->frame.size != size) continue;
            *out = pool_remove(space, link);
            return OVS_OK;
        }
        while (space->pool && !fits(space, tier, size)) pool_destroy_one(space);
    }
    return frame_create(space, size, tier, out);
}

void frame_recycle(ovs_space *space, const struct frame *frame) {
    struct pooled *node = frame->tier == OVS_SLOW ? malloc(sizeof *node) : NULL;
    if (!node) {
        if (frame->window) await_queued_copies(space);
        frame_destroy(space, frame);
        return;
    }
    *node = (struct pooled){.frame = *frame, .next = space->pool};
    space->pool = node;
    space->counters.pool_bytes += frame->size;
}

void pool_clear(ovs_space *space) {
    while (space->pool) pool_destroy_one(space);
}

ovs_status ovs_pool_add(ovs_space *space, uint64_t page_size) {
    if (!page_size || page_size % OVS_GRANULE)
        return fail(OVS_INVALID, "a page must be a multiple of 2 MiB");
    TRY(space_enter(space));
    struct frame frame;
    ovs_status status = frame_create(space, page_size, OVS_SLOW, &frame);
    if (!status) frame_recycle(space, &frame);
    return space_leave(space, status);
}

uint64_t ovs_pool_count(ovs_space *space, uint64_t page_size) {
    uint64_t count = 0;
    if (space_enter(space)) return 0;
    for (const struct pooled *node = space->pool; node; node = node->next)
        count += node->frame.size == page_size;
    space_leave(space, OVS_OK);
    return count;
}

ovs_status ovs_pool_trim(ovs_space *space, uint64_t kept) {
    TRY(space_enter(space));
    while (space->pool && space->counters.pool_bytes - space->pool->frame.size >= kept)
        pool_destroy_one(space);
    return space_leave(space, OVS_OK);
}

ovs_status ovs_charge(ovs_space *space, int64_t bytes) {
    TRY(space_enter(space));
    if (bytes > 0) return space_leave(space, charge(space, OVS_FAST, (size_t)bytes));
    refund(space, OVS_FAST, (size_t)-bytes);
    return space_leave(space, OVS_OK);
}
