/* This file creates allocations, chooses the first tier of their pages, and keeps their totals. */
#include <inttypes.h>
#include <stdlib.h>

#include "interposer.h"

/* Including its cache, a GPU maps at most this much plus 125% of the program's peak. */
#define CACHE_SLACK (256 * MIB)

uint64_t page_bytes(const struct allocation *alloc, size_t index) {
    return min_u64(alloc->device->page_size, alloc->size - index * alloc->device->page_size);
}

/* Add a page to the totals, or subtract it if `sign` is -1. */
static void tally(const struct allocation *alloc, size_t index, int sign) {
    struct device *device = alloc->device;
    const struct page *page = &alloc->pages[index];
    uint64_t bytes = (uint64_t)sign * page_bytes(alloc, index);
    bool spilled = page->tier == OVS_SLOW;
    device->mapped_bytes += bytes;
    if (spilled) device->spilled_bytes += bytes;
    if (alloc->kind == ALLOC_CACHED) return;
    device->stats->allocated_bytes += bytes;
    if (spilled) device->stats->spilled_bytes += bytes;
    if (page->claimed) device->stats->claimed_bytes += bytes;
    else if (spilled) device->unclaimed_spilled_bytes += bytes;
}

static void allocation_tally(const struct allocation *alloc, int sign) {
    for (size_t index = 0; index < alloc->page_count; index++) tally(alloc, index, sign);
    if (!alloc->heap) return;
    alloc->heap->reserved += (uint64_t)sign * alloc->size;
    note_peak(&alloc->heap->peak_reserved, alloc->heap->reserved);
}

void page_set(struct allocation *alloc, size_t index, ovs_tier tier, bool claimed) {
    tally(alloc, index, -1);
    alloc->pages[index].tier = tier;
    alloc->pages[index].claimed = claimed;
    alloc->pages[index].was_evicted &= tier == OVS_SLOW;
    tally(alloc, index, 1);
}

void allocation_await_prefetches(struct allocation *alloc) {
    if (alloc->was_prefetched) ovs_ring_settle(alloc->device->space);
    alloc->was_prefetched = false;
}

void allocation_destroy(struct allocation *alloc) {
    allocation_tally(alloc, -1);
    range_remove(alloc->address);
    allocation_await_prefetches(alloc);
    ovs_discard(&alloc->buffer);
    device_changed(alloc->device);
    free(alloc);
}


static uint64_t resident_bytes(const struct allocation *alloc) {
    uint64_t bytes = 0;
    for (size_t index = 0; index < alloc->page_count; index++)
        if (alloc->pages[index].tier == OVS_FAST) bytes += page_bytes(alloc, index);
    return bytes;
}

static void drop(struct allocation **link) {
    struct allocation *alloc = *link;
    *link = alloc->next;
    allocation_destroy(alloc);
}

void cache_put(struct allocation *alloc) {
    allocation_tally(alloc, -1);
    alloc->kind = ALLOC_CACHED;
    alloc->cached_at = now_ns();
    if (alloc->heap && !alloc->heap->pool) alloc->heap = NULL;
    for (size_t index = 0; index < alloc->page_count; index++)
        alloc->pages[index] = (struct page){.tier = alloc->pages[index].tier};
    allocation_tally(alloc, 1);
    alloc->next = alloc->device->cache;
    alloc->device->cache = alloc;
    device_changed(alloc->device);
}

void cache_expire(struct device *device, uint64_t before_ns) {
    for (struct allocation **link = &device->cache, *alloc; (alloc = *link);) {
        bool kept = alloc->heap && alloc->heap->reserved <= alloc->heap->kept &&
                    resident_bytes(alloc) == alloc->size;
        if (alloc->cached_at < before_ns && !kept) drop(link);
        else link = &alloc->next;
    }
}

void cache_trim(struct heap *heap, uint64_t kept) {
    for (struct allocation **link = &heap->device->cache; *link && heap->reserved > kept;) {
        if ((*link)->heap == heap) drop(link);
        else link = &(*link)->next;
    }
}

bool cache_clear(struct device *device) {
    bool had_any = device->cache;
    while (device->cache) drop(&device->cache);
    return had_any;
}

uint64_t cached_fast_bytes(const struct device *device) {
    const struct device_stats *stats = device->stats;
    uint64_t cached = device->mapped_bytes - (stats->allocated_bytes - stats->unpaged_bytes);
    return cached - (device->spilled_bytes - stats->spilled_bytes);
}

static void cache_bound(struct device *device, uint64_t coming) {
    uint64_t peak = device->stats->peak_allocated_bytes;
    while (device->cache && device->mapped_bytes + coming > peak + peak / 4 + CACHE_SLACK) {
        struct allocation **oldest = &device->cache;
        while ((*oldest)->next) oldest = &(*oldest)->next;
        drop(oldest);
    }
}

bool allocation_suits(const struct allocation *alloc, uint64_t size) {
    size = round_up(size, OVS_GRANULE);
    return size <= alloc->size && alloc->size <= size + size / 8;
}

static struct allocation *cache_take(struct device *device, uint64_t size, bool exactly) {
    for (struct allocation **link = &device->cache, *alloc; (alloc = *link); link = &alloc->next) {
        if (exactly ? alloc->size != size : !allocation_suits(alloc, size)) continue;
        *link = alloc->next;
        allocation_tally(alloc, -1);
        return alloc;
    }
    return NULL;
}

/* --- A new allocation is resident as far as it fits. Hot pages are promoted later. --- */

static uint64_t available_for_new(struct device *device, bool use_headroom) {
    return min_u64(gpu_available(device, use_headroom), lease_available(device));
}

static uint64_t resident_part(struct device *device, uint64_t size) {
    bool use_headroom = !device->stats->spilled_bytes;
    if (size <= available_for_new(device, use_headroom)) return size;
    frees_await();
    /* Freeing spilled allocations would make no room, and pinning them again is the slowest
     * part. */
    for (struct allocation **link = &device->cache; *link;) {
        if (resident_bytes(*link)) drop(link);
        else link = &(*link)->next;
    }
    if (size > available_for_new(device, use_headroom)) lease_request(device, size);
    if (size <= available_for_new(device, use_headroom)) return size;
    return min_u64(size, available_for_new(device, false)) / device->page_size * device->page_size;
}

static ovs_status place(struct allocation *alloc, uint64_t *resident) {
    struct device *device = alloc->device;
    for (;; *resident = *resident / 2 / device->page_size * device->page_size) {
        uint64_t spilled = alloc->size - *resident;
        uint64_t pooled =
            spilled + lease_loan_bytes(device, *resident) - lease_loan_bytes(device, 0);
        if (spilled && !host_prepare(device, pooled) &&
            !(cache_clear(device) && host_prepare(device, pooled)))
            return OVS_NO_SLOW;
        ovs_status status =
            ovs_alloc(device->space, alloc->size, device->page_size, *resident, &alloc->buffer);
        if (status != OVS_NO_FAST || !*resident) return status; /* Another process took it. */
    }
}

static void explain_refusal(const struct device *device, uint64_t size, ovs_status status) {
    if (!record_diagnostic(DIAGNOSTIC_HOST_FULL, size)) return;
    warn_user("out of memory: %" PRIu64 " MiB more do not fit on GPU %d, and %s.", size / MIB,
        device->ordinal,
        status == OVS_NO_SLOW ? "host RAM or the host limit has no room for them either. Raise "
                                "--budget or --host-limit, or free some RAM"
                              : ovs_error());
}

static struct allocation *create(struct device *device, uint64_t size) {
    cache_bound(device, size);
    uint64_t resident = resident_part(device, size);
    size_t page_count = round_up(size, device->page_size) / device->page_size;
    struct allocation *alloc = NULL;
    ovs_status status = OVS_NO_SLOW;
    if (resident == size || size - resident <= host_available(device) + device->spilled_bytes)
        alloc = calloc(1, sizeof *alloc + page_count * sizeof *alloc->pages);
    if (alloc) {
        *alloc = (struct allocation){.device = device, .size = size, .page_count = page_count};
        status = place(alloc, &resident);
    }
    if (!status && range_add(alloc->address = ovs_address(alloc->buffer), alloc)) {
        for (size_t index = 0; index < page_count; index++)
            alloc->pages[index].tier = index * device->page_size < resident ? OVS_FAST : OVS_SLOW;
        return alloc;
    }
    if (!is_paused()) explain_refusal(device, size, status);
    if (alloc) ovs_discard(&alloc->buffer);
    free(alloc);
    return NULL;
}

/* A paused tenant may have no budget and too little host memory, so it retries once it resumes. */
static struct allocation *create_or_wait(struct device *device, uint64_t size) {
    struct allocation *alloc = create(device, size);
    if (alloc || !is_paused()) return alloc;
    leave(CUDA_SUCCESS);
    pause_wait();
    enter();
    return create(device, size);
}

struct allocation *allocation_acquire(struct device *device, uint64_t size, struct heap *heap) {
    static uint64_t serial = (uint64_t)1 << 48; /* This is above the driver's own buffer ids. */
    if (size > UINT64_MAX / 4) return NULL;
    size = round_up(size, OVS_GRANULE);
    struct allocation *alloc = cache_take(device, size, !heap);
    if (!alloc && !(alloc = create_or_wait(device, size))) return NULL;
    alloc->kind = ALLOC_DEDICATED;
    alloc->heap = heap;
    alloc->program_address = alloc->address;
    alloc->created_at = sampled_launches();
    alloc->serial = serial += OVS_GRANULE; /* This leaves an id for each block in a slab. */
    allocation_tally(alloc, 1);
    device_changed(device);
    return alloc;
}
