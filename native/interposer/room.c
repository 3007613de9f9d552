/* Choosing pages at once, where the launcher would be too late: for memory that cannot spill, and
 * for a tenant's new terms. The least recently hit go first, and come back last. */
#include <stdlib.h>

#include "interposer.h"

#define ROOM_DRAIN_MS 10000
#define FIRST_RELIEF (256 * MIB)

struct candidate {
    uint64_t address, bytes;
    uint64_t rank; /* the lowest moves first */
    struct page *page;
};

struct choice {
    ovs_tier tier;
    uint64_t bytes; /* at least so many go out, and at most so many come in */
    bool claimed_too;
    bool is_eviction;
};

static int by_rank(const void *left, const void *right) {
    const struct candidate *a = left, *b = right;
    return (a->rank > b->rank) - (a->rank < b->rank);
}

static size_t list_candidates(struct device *device, struct choice choice, struct candidate *list) {
    size_t count = 0;
    for (const struct range *range = ranges; range < ranges + range_count; range++) {
        struct area *area = range->area;
        if (area->device != device || range->start != area->address || area->kind == AREA_CACHED)
            continue;
        /* A kernel is given the start of an array, so a hit stands for the pages after it too. */
        uint64_t last_hit = 0;
        for (size_t index = 0; index < area->page_count; index++) {
            struct page *page = &area->pages[index];
            if (page->last_hit) last_hit = page->last_hit;
            bool returns = choice.tier == OVS_FAST && page->was_evicted;
            if (page->tier == choice.tier || (page->claimed && !choice.claimed_too && !returns))
                continue;
            uint64_t worth = page->claimed ? INT64_MAX : 2 * last_hit + (area->kind == AREA_SLAB);
            list[count++] = (struct candidate){
                area->address + index * device->page_size,
                page_bytes(area, index),
                choice.tier == OVS_SLOW ? worth : ~(worth | (uint64_t)returns << 63),
                page,
            };
        }
    }
    return count;
}

/* A host page fits only a page of its size, and pinning another is ten times slower than a copy. */
static void prefer_pooled(struct device *device, struct candidate *list, size_t count) {
    struct {
        bool is_counted;
        uint64_t left;
    } sizes[LARGEST_BATCH / OVS_GRANULE + 1] = {0};
    for (size_t i = 0; i < count; i++) {
        size_t size = list[i].bytes / OVS_GRANULE;
        if (!sizes[size].is_counted)
            sizes[size].left = ovs_pool_count(device->space, list[i].bytes);
        sizes[size].is_counted = true;
        list[i].rank = sizes[size].left ? i : count + i;
        sizes[size].left -= sizes[size].left > 0;
    }
    qsort(list, count, sizeof *list, by_rank);
}

/* In an eviction, the pages whose host pages are ready have ranks below the count. */
static size_t rank_candidates(struct device *device, struct choice choice, struct candidate *list) {
    size_t count = list_candidates(device, choice, list);
    qsort(list, count, sizeof *list, by_rank);
    if (choice.is_eviction) prefer_pooled(device, list, count);
    return count;
}

static ovs_status move_chosen(struct device *device, struct choice choice) {
    size_t most = device->mapped_bytes / OVS_GRANULE + 1, count = 0;
    struct candidate *list = calloc(most, sizeof *list);
    struct move *moves = calloc(most, sizeof *moves);
    ovs_status status = OVS_FAILED;
    uint64_t chosen = 0;
    if (list && moves) {
        most = rank_candidates(device, choice, list);
        for (const struct candidate *each = list; each < list + most && choice.bytes; each++) {
            if (choice.tier == OVS_FAST && each->bytes > choice.bytes) continue;
            uint64_t limit = each->rank < most ? LARGEST_REPAYMENT : LARGEST_BATCH;
            if (choice.is_eviction && (chosen += each->bytes) > limit) break;
            moves[count++] = (struct move){each->address, choice.tier};
            choice.bytes = excess(choice.bytes, each->bytes);
            if (choice.tier == OVS_SLOW) each->page->was_evicted = choice.is_eviction;
        }
        /* Else the program would queue work between two steps, and each would wait for it. */
        if (count && (choice.is_eviction || choice.tier == OVS_FAST)) hold_set(true);
        status = move_pages(device, moves, count, ROOM_DRAIN_MS, true);
    }
    free(list);
    free(moves);
    return status;
}

static void demote(struct device *device, uint64_t bytes, bool claimed_too) {
    move_chosen(device, (struct choice){OVS_SLOW, bytes, claimed_too, false});
}

ovs_status repay(struct device *device, uint64_t bytes) {
    frees_collect();
    if (cached_fast_bytes(device) && cache_clear(device)) return OVS_OK;
    if (!host_room(device)) return OVS_NO_SLOW;
    return move_chosen(device, (struct choice){OVS_SLOW, bytes, true, true});
}

bool pin_ahead(struct device *device, uint64_t bytes, uint64_t deadline_ns) {
    uint64_t before = device_counters(device).pool_bytes, ready = before;
    if (ready >= bytes || bytes > host_room(device)) return false;
    struct candidate *list = calloc(device->mapped_bytes / OVS_GRANULE + 1, sizeof *list);
    if (!list) return false;
    size_t count = rank_candidates(device, (struct choice){OVS_SLOW, bytes, true, true}, list);
    for (const struct candidate *each = list; each < list + count && ready < bytes; each++) {
        if (each->rank < count) continue;
        if (ovs_pool_add(device->space, each->bytes)) break;
        ready += each->bytes;
        if (now_ns() > deadline_ns) break;
    }
    free(list);
    return ready > before;
}

ovs_status refill(struct device *device) {
    uint64_t room = fast_room(device, false);
    bool all_fits = device->account->spilled_bytes <= room;
    room = least(room, LARGEST_REFILL);
    return move_chosen(device, (struct choice){OVS_FAST, room, all_fits, false});
}

void make_room(struct device *device, uint64_t bytes, bool claimed_too) {
    bool to_the_brim = !device->account->spilled_bytes;
    if (bytes <= fast_room(device, to_the_brim)) return;
    frees_await();
    cache_clear(device);
    if (bytes > fast_room(device, to_the_brim))
        demote(device, bytes - fast_room(device, false), claimed_too);
}

bool relieve_driver(int attempt) {
    bool relieved = false;
    enter();
    struct context *context = current_context();
    FOR_EACH_DEVICE(device) {
        if (context && context->ordinal != device->ordinal) continue;
        uint64_t before = device_counters(device).fast_bytes;
        frees_collect();
        cache_clear(device);
        if (device_counters(device).fast_bytes == before)
            demote(device, FIRST_RELIEF << 2 * attempt, true);
        relieved |= device_counters(device).fast_bytes < before;
    }
    leave(CUDA_SUCCESS);
    return relieved;
}
