/* Allocations. A large one has an area to itself, and small ones share a slab of one page. */
#include <stdlib.h>

#include "interposer.h"

#define LARGEST_SMALL MIB
#define UNIT OVS_ALIGNMENT
#define UNITS (OVS_GRANULE / UNIT)
#define FREED ((uint32_t)1 << 31)

struct slab {
    size_t live;
    size_t first_gap;      /* no unit before it is free */
    size_t longest_gap;    /* at most */
    uint32_t sizes[UNITS]; /* at the first unit of each allocation, perhaps with FREED */
};

static size_t units_for(uint64_t size) { return round_up(size & ~FREED, UNIT) / UNIT; }

static void count_use(struct heap *heap, int64_t bytes) {
    note_peak(&heap->peak_used, heap->used += (uint64_t)bytes);
}

static uint64_t fit_in(struct area *area, uint64_t size) {
    struct slab *slab = area->slab;
    size_t wanted = units_for(size);
    if (wanted > slab->longest_gap) return 0;
    while (slab->first_gap < UNITS && slab->sizes[slab->first_gap])
        slab->first_gap += units_for(slab->sizes[slab->first_gap]);
    for (size_t start = slab->first_gap, at = start; at < UNITS;) {
        if (slab->sizes[at]) start = at += units_for(slab->sizes[at]);
        else if (++at - start == wanted) {
            slab->sizes[start] = (uint32_t)size;
            slab->live++;
            return area->address + start * UNIT;
        }
    }
    slab->longest_gap = wanted - 1;
    return 0;
}

static uint64_t allocate_small(struct heap *heap, uint64_t size) {
    for (struct area *area = heap->slabs; area; area = area->next) {
        uint64_t address = fit_in(area, size);
        if (address) return address;
    }
    struct slab *slab = calloc(1, sizeof *slab);
    struct area *area = slab ? area_take(heap->device, OVS_GRANULE, heap) : NULL;
    if (!area) {
        free(slab);
        return 0;
    }
    slab->longest_gap = UNITS;
    area->kind = AREA_SLAB;
    area->slab = slab;
    area->next = heap->slabs;
    heap->slabs = area;
    return fit_in(area, size);
}

static uint64_t allocate_whole(struct heap *heap, uint64_t size) {
    struct area *area = area_take(heap->device, size, heap);
    if (!area) return 0;
    area->whole.requested = size;
    area->whole.is_freed = false;
    return area->address;
}

uint64_t heap_allocate(struct heap *heap, uint64_t size) {
    uint64_t address = (size <= LARGEST_SMALL ? allocate_small : allocate_whole)(heap, size);
    if (address) count_use(heap, (int64_t)size);
    return address;
}

bool allocation_at(uint64_t address, struct allocation *out) {
    const struct range *range = range_at(address);
    struct area *area = range ? range->area : NULL;
    if (area && area->kind == AREA_WHOLE) {
        uint64_t size = area->whole.requested;
        *out = (struct allocation){area, area->address, size, area->whole.is_freed};
    } else if (area && area->kind == AREA_SLAB) {
        size_t unit = (address - area->address) / UNIT;
        while (unit && !area->slab->sizes[unit]) unit--;
        uint32_t size = area->slab->sizes[unit];
        *out = (struct allocation){area, area->address + unit * UNIT, size & ~FREED, size & FREED};
    } else {
        return false;
    }
    return address - out->address < out->size;
}

static uint32_t *size_in_slab(const struct allocation *allocation) {
    const struct area *area = allocation->area;
    return &area->slab->sizes[(allocation->address - area->address) / UNIT];
}

void allocation_mark_freed(const struct allocation *allocation) {
    struct area *area = allocation->area;
    if (area->kind == AREA_SLAB) *size_in_slab(allocation) |= FREED;
    else area->whole.is_freed = true;
    count_use(area->heap, -(int64_t)allocation->size);
}

bool allocation_reuse(const struct allocation *allocation, uint64_t size) {
    struct area *area = allocation->area;
    if (area->kind == AREA_SLAB) {
        if (size > LARGEST_SMALL || units_for(size) != units_for(allocation->size)) return false;
        *size_in_slab(allocation) = (uint32_t)size;
    } else {
        if (size <= LARGEST_SMALL || size > area->size || !area_suits(area, size)) return false;
        area->whole.requested = size;
        area->whole.is_freed = false;
    }
    count_use(area->heap, (int64_t)size);
    return true;
}

void allocation_release(const struct allocation *allocation) {
    struct area *area = allocation->area;
    if (area->kind == AREA_SLAB) {
        struct slab *slab = area->slab;
        *size_in_slab(allocation) = 0;
        slab->first_gap = least(slab->first_gap, (allocation->address - area->address) / UNIT);
        slab->longest_gap = UNITS;
        if (--slab->live) return;
        struct area **link = &area->heap->slabs;
        while (*link != area) link = &(*link)->next;
        *link = area->next;
        free(slab);
    }
    area_cache(area);
}

void heap_destroy(struct heap *heap) {
    for (size_t i = range_count; i--;) {
        struct area *area = ranges[i].area;
        if (area->heap != heap) continue;
        if (area->kind == AREA_SLAB) free(area->slab);
        area_destroy(area);
    }
    heap->slabs = NULL;
}
