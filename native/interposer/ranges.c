/* From an address to its area and page. */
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
    return low && address - ranges[low - 1].start < ranges[low - 1].area->size ? low - 1 : low;
}

bool range_add(uint64_t start, struct area *area) {
    if (!grow(&ranges, range_count, &capacity, sizeof *ranges)) return false;
    size_t at = range_after(start);
    memmove(&ranges[at + 1], &ranges[at], (range_count++ - at) * sizeof *ranges);
    ranges[at] = (struct range){start, area};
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

bool spot_at(uint64_t address, struct spot *out) {
    const struct range *range = range_at(address);
    if (!range || range->area->kind == AREA_CACHED) return false;
    uint64_t page_size = range->area->device->page_size;
    size_t index = (address - range->start) / page_size;
    *out = (struct spot){range->area, index, range->start + index * page_size};
    return true;
}
