/* Moving pages under a running program: close the gate, drain once, exchange, open the gate. */
#include "interposer.h"

/* Promoted pages leave host pages for the next demotions, so only the first batch creates any. */
#define EXCHANGED_BATCH (128 * MIB)
#define BATCH_PAGES (LARGEST_BATCH / OVS_GRANULE)

struct queue {
    const struct move *next, *end;
    ovs_tier tier;
    bool for_planner;
};

struct batch {
    ovs_change changes[BATCH_PAGES];
    struct spot spots[BATCH_PAGES];
    size_t count;
    uint64_t bytes;
};

/* The program has gone on since the move was chosen, so its page may be gone, or moved. */
static bool is_due(const struct device *device, const struct queue *queue, struct spot *spot) {
    if (queue->next->tier != queue->tier || !spot_at(queue->next->address, spot)) return false;
    const struct page *page = &spot->area->pages[spot->index];
    return spot->area->device == device && page->tier != queue->tier &&
           (queue->for_planner || !page->claimed);
}

static bool is_in(const struct batch *batch, const struct spot *spot) {
    for (size_t i = 0; i < batch->count; i++)
        if (batch->spots[i].area == spot->area && batch->spots[i].index == spot->index) return true;
    return false;
}

static bool fill(struct batch *batch, struct device *device, struct queue *queue, uint64_t room) {
    batch->count = batch->bytes = 0;
    for (struct spot spot; queue->next < queue->end; queue->next++) {
        if (!is_due(device, queue, &spot) || is_in(batch, &spot)) continue;
        uint64_t bytes = page_bytes(spot.area, spot.index);
        if (batch->bytes + bytes > room || batch->count == BATCH_PAGES) break;
        batch->bytes += bytes;
        batch->spots[batch->count] = spot;
        batch->changes[batch->count++] = (ovs_change){spot.area->buffer, spot.index, queue->tier};
    }
    return batch->count;
}

static ovs_status carry_out(struct device *device, const struct batch *batch) {
    ovs_status status = ovs_move(device->space, batch->changes, batch->count);
    for (const struct spot *spot = batch->spots; spot < batch->spots + batch->count; spot++) {
        const struct page *page = &spot->area->pages[spot->index];
        ovs_tier tier = (ovs_tier)ovs_page_tier(spot->area->buffer, spot->index);
        device->account->moved_pages += tier != page->tier;
        page_set(spot->area, spot->index, tier, page->claimed);
    }
    if (status == OVS_FAILED && remark(REMARK_MOVE_FAILED, batch->bytes))
        say("a move failed: %s.", ovs_error());
    return status;
}

static bool has_any(struct queue queue) {
    while (queue.next < queue.end && queue.next->tier != queue.tier) queue.next++;
    return queue.next < queue.end;
}

static uint64_t room_down(struct device *device) {
    uint64_t pooled = device_counters(device).pool_bytes;
    return least(host_room(device), pooled > EXCHANGED_BATCH ? pooled : EXCHANGED_BATCH);
}

static ovs_status exchange(struct device *device, struct queue up, struct queue down) {
    struct batch batch;
    uint64_t most = has_any(down) ? EXCHANGED_BATCH : LARGEST_REFILL;
    if (!has_any(up)) most = LARGEST_REPAYMENT;
    for (uint64_t room = fast_room(device, false);;) {
        uint64_t unused = excess(device->account->budget_bytes, device_counters(device).fast_bytes);
        if (fill(&batch, device, &up, least(least(room, unused), most))) room -= batch.bytes;
        else if (fill(&batch, device, &down, least(room_down(device), most))) room += batch.bytes;
        else return OVS_OK;
        ovs_status status = carry_out(device, &batch);
        if (status) return status;
    }
}

static bool hold_still(struct device *device, uint64_t drain_ms) {
    if (has_ungated_calls() && !ledger()->remarks[REMARK_UNGATED_CALL].count)
        remark(REMARK_UNGATED_CALL, 0);
    uint64_t deadline = now_ns() + drain_ms * MILLISECOND_NS;
    if (any_capture() || has_ungated_calls() || !device_lodge(device) || !gate_close(deadline))
        return false;
    if (drain_contexts(deadline)) return true;
    gate_open();
    return false;
}

ovs_status move_pages(struct device *device, const struct move *moves, size_t count,
                      uint64_t drain_ms, bool for_planner) {
    if (!count) return OVS_OK;
    struct queue up = {moves, moves + count, OVS_FAST, for_planner};
    struct queue down = {moves, moves + count, OVS_SLOW, for_planner};
    if ((driver_lacks_memory() && has_any(up)) || !hold_still(device, drain_ms)) {
        device->account->dropped_moves++;
        return OVS_BUSY;
    }
    uint64_t start = now_ns();
    frees_collect();
    if (cached_fast_bytes(device)) cache_clear(device);
    ovs_status status = exchange(device, up, down);
    gate_open();
    device->moving_ns += now_ns() - start;
    device_changed(device);
    return status;
}
