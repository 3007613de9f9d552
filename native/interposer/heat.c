/* Counting the pages that launch arguments point into. It is a hint: no result depends on it. */
#include <string.h>

#include "interposer.h"
#include "lanes.h"

/* Between two surveys. A burst of consecutive launches cannot fall in step with a loop. */
#define SAMPLES_PER_BURST 2048
#define POINTERS_PER_SAMPLE 16
#define MOST_POINTERS 65536
#define SIGNATURES 1024
#define BURST_PERIOD_NS (100 * MILLISECOND_NS)
#define SAMPLES_PER_WINDOW 4096
#define WINDOW_NS ((uint64_t)1000 * MILLISECOND_NS)
#define REST_NS (14 * WINDOW_NS) /* after two windows, since sampling slows each launch */
#define LONG_WINDOW_NS (8 * WINDOW_NS) /* for a program whose launches are few, and slow */

static atomic_long samples_left;
static uint64_t launches_sampled;

bool is_sampling(void) {
    return atomic_load_explicit(&samples_left, memory_order_relaxed) > 0 || ovs_is_tracing();
}

void stop_sampling(void) { samples_left = 0; }

void resume_sampling(void) {
    lanes_shut();
    samples_left = SAMPLES_PER_BURST;
}

/* Any word may be a pointer, in a structure too. */
static void scan(const void *bytes, size_t size, struct pointers *into) {
    for (size_t at = 0; at + sizeof(uint64_t) <= size; at += sizeof(uint64_t)) {
        uint64_t address;
        memcpy(&address, (const char *)bytes + at, sizeof address);
        if (range_at(address) && into->count < MOST_POINTERS &&
            grow(&into->items, into->count, &into->capacity, sizeof address))
            into->items[into->count++] = address;
    }
}

/* The driver logs each question that fails, so what made one fail is remembered. A handle can be
 * used again for another kernel, so only the driver's answer says that a parameter exists. */
struct signature {
    CUfunction function;
    bool is_kernel; /* a launch takes either kind of handle */
    size_t count;
};

static CUresult parameter_size(const struct signature *signature, size_t index, size_t *size) {
    size_t offset;
    if (signature->is_kernel)
        return real.cuKernelGetParamInfo((CUkernel)signature->function, index, &offset, size);
    return real.cuFuncGetParamInfo(signature->function, index, &offset, size);
}

static void scan_parameters(CUfunction function, void **parameters, struct pointers *into) {
    static struct signature signatures[SIGNATURES];
    struct signature *signature = &signatures[((uintptr_t)function * 0x9e3779b97f4a7c15u) >> 54];
    size_t size;
    if (signature->function != function) {
        *signature = (struct signature){function, false, SIZE_MAX};
        signature->is_kernel = parameter_size(signature, 0, &size) == CUDA_ERROR_INVALID_HANDLE;
    }
    size_t index = 0;
    for (; index < signature->count && !parameter_size(signature, index, &size); index++)
        if (parameters[index]) scan(parameters[index], size, into);
    signature->count = index;
}

struct parameter_buffer parameter_buffer(void **extra) {
    const void *bytes = NULL;
    const size_t *size = NULL;
    for (; extra[0]; extra += 2) {
        if ((uintptr_t)extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT) bytes = extra[1];
        if ((uintptr_t)extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT) size = extra[1];
    }
    return (struct parameter_buffer){bytes, bytes && size ? *size : 0};
}

void find_pointers(CUfunction function, void **parameters, void **extra, struct pointers *into) {
    if (parameters) {
        scan_parameters(function, parameters, into);
    } else if (extra) {
        struct parameter_buffer buffer = parameter_buffer(extra);
        scan(buffer.bytes, buffer.size, into);
    }
}

/* An array is taken to reach the end of its allocation, or the next page where one has started. */
static void trace_use(uint64_t address, struct spot spot) {
    struct allocation allocation;
    uint64_t end = spot.address + page_bytes(spot.area, spot.index), limit = UINT64_MAX;
    if (spot.area->pages[spot.index].claimed) return; /* the planner knows better */
    if (spot.area->kind != AREA_HANDLE && allocation_at(address, &allocation))
        limit = allocation.address + allocation.size;
    while (end < limit && spot_at(end, &spot) && !spot.area->pages[spot.index].last_hit)
        end += page_bytes(spot.area, spot.index);
    uint64_t size = excess(least(end, limit), address);
    ovs_trace(NULL, (ovs_event){OVS_USED, address, size, .value = OVS_USE_IS_GUESSED}, NULL);
}

void count_hits(const struct pointers *pointers) {
    samples_left -= 1 + (long)pointers->count / POINTERS_PER_SAMPLE;
    launches_sampled++;
    for (size_t i = 0; i < pointers->count; i++) {
        struct spot spot;
        if (!spot_at(pointers->items[i], &spot)) continue;
        struct page *page = &spot.area->pages[spot.index];
        uint32_t offset = (uint32_t)(pointers->items[i] - spot.address);
        if (!page->hits++ || offset > page->tail_offset) {
            page->tail_offset = offset;
            page->tail_hits = 0;
        }
        page->tail_hits += offset == page->tail_offset;
        page->last_hit = launches_sampled;
        spot.area->device->has_news = true;
        if (ovs_is_tracing()) trace_use(pointers->items[i], spot);
    }
}

uint64_t sampled_launches(void) { return launches_sampled; }

/* --- A tenant's working set: what was hit in this window of its work, or in the last. --- */

static uint64_t window_start, last_window_start;

void watch_working_set(uint64_t worked_ns) {
    static uint64_t window_ns, burst_ns, rest_ns, windows;
    if ((rest_ns = excess(rest_ns, worked_ns))) return;
    if ((burst_ns += worked_ns) >= BURST_PERIOD_NS) {
        burst_ns = 0;
        resume_sampling();
    }
    uint64_t samples = launches_sampled - window_start;
    window_ns += worked_ns;
    if (!samples || window_ns < (samples < SAMPLES_PER_WINDOW ? LONG_WINDOW_NS : WINDOW_NS)) return;
    last_window_start = window_start;
    window_start = launches_sampled;
    if (++windows % 2 == 0) rest_ns = REST_NS;
    window_ns = 0;
}

uint64_t working_bytes(const struct device *device) {
    uint64_t bytes = 0, open_end = 0;
    bool is_hit = false;
    for (const struct range *range = ranges; range < ranges + range_count; range++) {
        const struct area *area = range->area;
        if (area->device != device || area->kind == AREA_CACHED || range->start != area->shown)
            continue;
        is_hit &= area->kind == AREA_HANDLE && range->start == open_end;
        open_end = area->kind == AREA_HANDLE ? range->start + area->size : 0;
        for (size_t index = 0; index < area->page_count; index++) {
            const struct page *page = &area->pages[index];
            is_hit |= page->last_hit > last_window_start;
            if (is_hit || page->claimed || area->born >= last_window_start)
                bytes += page_bytes(area, index);
        }
    }
    return bytes;
}
