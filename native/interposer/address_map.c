/* This file maps an address to its allocation and its page, by binary search. */
#include <string.h>

#include "interposer.h"

struct range *ranges;
size_t range_count;
static size_t capacity;

size_t range_after(uint64_t address) {
    size_t low = 0, high = range_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (ranges[middle].start <= address) low = middle + 1;
        else high = middle;
    }
    return low && address - ranges[low - 1].start < ranges[low - 1].alloc->size ? low - 1 : low;
}

bool range_add(uint64_t start, struct allocation *alloc) {
    if (!grow(&ranges, range_count, &capacity, sizeof *ranges)) return false;
    size_t at = range_after(start);
    memmove(&ranges[at + 1], &ranges[at], (range_count++ - at) * sizeof *ranges);
    ranges[at] = (struct range){start, alloc};
    return true;
}

void range_remove(uint64_t start) {
    size_t at = range_after(start);
    memmove(&ranges[at], &ranges[at + 1], (--range_count - at) * sizeof *ranges);
}

const struct range *range_at(uint64_t address) {
    if (!range_count || address < ranges[0].start) return NULL;
    size_t at = range_after(address);
    return at < range_count && ranges[at].start <= address ? &ranges[at] : NULL;
}

bool page_ref_at(uint64_t address, struct page_ref *out) {
    const struct range *range = range_at(address);
    if (!range || range->alloc->kind == ALLOC_CACHED) return false;
    uint64_t page_size = range->alloc->device->page_size;
    size_t index = (address - range->start) / page_size;
    *out = (struct page_ref){range->alloc, index, range->start + index * page_size};
    return true;
}
