/* This file tracks the GPU memory that the driver must allocate itself. Such memory stays resident,
 * and counts against the budget. */
#include <inttypes.h>

#include "interposer.h"

static struct unpaged {
    uint64_t key; /* This is an address or a handle. */
    struct device *device;
    uint64_t bytes;
    CUcontext context; /* The memory is freed with this context, if there is one. */
    unsigned references;
    uint64_t mapped_at;
} *items;
static size_t count, capacity;

bool charge_unpaged(struct device *device, int64_t bytes) {
    if (bytes > 0 && lease_request_unpaged(device, (uint64_t)bytes) < (uint64_t)bytes) return false;
    if (bytes > 0 && (uint64_t)bytes > device->stats->budget_bytes) return false;
    if (bytes > 0) evict_to_fit(device, (uint64_t)bytes, true);
    if (ovs_charge(device->space, bytes)) return false;
    device->stats->unpaged_bytes += (uint64_t)bytes;
    device->stats->allocated_bytes += (uint64_t)bytes;
    device_changed(device);
    return true;
}

CUresult allocate_unpaged(const struct call *call, int ordinal, uint64_t bytes,
                          enum diagnostic kind, bool ends_with_context) {
    pause_wait();
    enter();
    struct device *device = device_open(ordinal);
    bool charged = device && bytes <= INT64_MAX && charge_unpaged(device, (int64_t)bytes);
    if (device && !charged)
        warn_user("out of memory: %" PRIu64 " bytes that cannot be paged do not fit the budget on "
            "GPU %d. Raise --budget, or a tenant's quota.", bytes, ordinal);
    leave(CUDA_SUCCESS);
    if (!charged) return device ? CUDA_ERROR_OUT_OF_MEMORY : call_driver(call);

    CUresult result = retried(call);
    enter();
    if (result || !grow(&items, count, &capacity, sizeof *items)) {
        charge_unpaged(device, -(int64_t)bytes);
        return leave(result);
    }
    struct context *context = ends_with_context ? current_context() : NULL;
    items[count++] = (struct unpaged){
        *(uint64_t *)call->words[0], device, bytes, context ? context->handle : NULL, 1, 0,
    };
    record_diagnostic(kind, bytes);
    return leave(result);
}

static struct unpaged *find(uint64_t key) {
    for (size_t i = 0; i < count; i++)
        if (items[i].key == key) return &items[i];
    return NULL;
}

static void refund_if_unused(struct unpaged *item) {
    if (item->references || item->mapped_at) return;
    charge_unpaged(item->device, -(int64_t)item->bytes);
    *item = items[--count];
}

void unpaged_retain(uint64_t key) {
    struct unpaged *item = find(key);
    if (item) item->references++;
}

void unpaged_release(uint64_t key) {
    struct unpaged *item = find(key);
    if (!item || !item->references) return;
    item->references--;
    refund_if_unused(item);
}

void unpaged_map(uint64_t key, uint64_t address) {
    struct unpaged *item = find(key);
    if (item) item->mapped_at = address;
}

void unpaged_unmap(uint64_t address, uint64_t size) {
    for (size_t i = count; i--;) {
        if (items[i].mapped_at - address >= size) continue;
        items[i].mapped_at = 0;
        refund_if_unused(&items[i]);
    }
}

void unpaged_forget(CUcontext context) {
    for (size_t i = count; i--;) {
        if (items[i].context != context) continue;
        items[i].references = 0;
        refund_if_unused(&items[i]);
    }
}
