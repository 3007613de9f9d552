/* This file wraps the queries about a pointer. The answer is the same in either tier, and hides our
 * pages. */
#include "interposer.h"

/* Find the block that the program takes the address to be part of. A view counts as one block. */
static bool describe(uint64_t address, struct block *out) {
    const struct range *range = range_at(address);
    if (!range || range->alloc->kind != ALLOC_HANDLE) return block_at(address, out);
    *out = (struct block){range->alloc, range->start, range->alloc->size, false};
    return true;
}

static void correct(CUpointer_attribute attribute, void *answer, const struct block *found) {
    const struct allocation *alloc = found->alloc;
    const struct heap *heap = alloc->heap; /* A view has none, and its range is its reservation. */
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)answer = CU_MEMORYTYPE_DEVICE; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)answer = alloc->device->ordinal; break;
    case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext *)answer = heap ? heap->context : NULL; break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        *(CUmemoryPool *)answer = heap ? heap->pool : NULL;
        break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        *(unsigned long long *)answer =
            alloc->serial + (heap ? found->address - alloc->address : 0);
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        if (heap) *(CUdeviceptr *)answer = found->address;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        if (heap) *(size_t *)answer = found->size;
        break;
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
        *(CUdeviceptr *)answer = heap ? alloc->address : found->address;
        break;
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE: *(size_t *)answer = alloc->size; break;
    default: break;
    }
}

WRAP(cuPointerGetAttribute, void *answer, CUpointer_attribute attribute, CUdeviceptr address) {
    if (!interposing()) return real_cuPointerGetAttribute(answer, attribute, address);
    struct block found;
    lock();
    CUresult result = real_cuPointerGetAttribute(answer, attribute, address);
    if (!result && describe(address, &found)) correct(attribute, answer, &found);
    unlock();
    return result;
}

WRAP(cuPointerGetAttributes, unsigned count, CUpointer_attribute *attributes, void **answers,
     CUdeviceptr address) {
    if (!interposing()) return real_cuPointerGetAttributes(count, attributes, answers, address);
    struct block found;
    lock();
    CUresult result = real_cuPointerGetAttributes(count, attributes, answers, address);
    if (!result && describe(address, &found))
        for (unsigned i = 0; i < count; i++) correct(attributes[i], answers[i], &found);
    unlock();
    return result;
}

WRAP(cuMemGetAddressRange_v2, CUdeviceptr *start, size_t *size, CUdeviceptr address) {
    if (!interposing()) return real_cuMemGetAddressRange_v2(start, size, address);
    struct block found;
    lock();
    bool ours = range_at(address), exists = describe(address, &found);
    unlock();
    if (!ours) return real_cuMemGetAddressRange_v2(start, size, address);
    if (exists && start) *start = found.address;
    if (exists && size) *size = found.size;
    return exists ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
