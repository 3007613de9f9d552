/* This file wraps CUDA arrays. Their layout is opaque, so they stay resident and each is charged
 * for its elements. */
#include "interposer.h"

static uint64_t at_least_one(uint64_t extent) { return extent ? extent : 1; }

static uint64_t bytes_in(const CUDA_ARRAY3D_DESCRIPTOR *array) {
    if (array->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) return 0;
    uint64_t channel = 4;
    switch (array->Format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8: channel = 1; break;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF: channel = 2; break;
    default: break;
    }
    return array->Width * at_least_one(array->Height) * at_least_one(array->Depth) *
           array->NumChannels * channel;
}

static CUresult create(const struct call *call, uint64_t bytes) {
    CUdevice ordinal = -1;
    real.cuCtxGetDevice(&ordinal);
    return allocate_unpaged(call, ordinal, bytes, DIAGNOSTIC_ARRAY, true);
}

static CUresult create_flat(const struct call *call) {
    const CUDA_ARRAY_DESCRIPTOR *flat = (const CUDA_ARRAY_DESCRIPTOR *)call->words[1];
    if (!flat) return call_driver(call);
    CUDA_ARRAY3D_DESCRIPTOR array = {
        flat->Width, flat->Height, 0, flat->Format, flat->NumChannels, 0,
    };
    return create(call, bytes_in(&array));
}

static CUresult create_solid(const struct call *call) {
    const CUDA_ARRAY3D_DESCRIPTOR *array = (const CUDA_ARRAY3D_DESCRIPTOR *)call->words[1];
    return array ? create(call, bytes_in(array)) : call_driver(call);
}

/* The smaller mipmap levels together are never larger than the first. */
static CUresult create_levels(const struct call *call) {
    const CUDA_ARRAY3D_DESCRIPTOR *array = (const CUDA_ARRAY3D_DESCRIPTOR *)call->words[1];
    return array ? create(call, bytes_in(array) * min_u64((unsigned)call->words[2], 2))
                 : call_driver(call);
}

static CUresult destroy(const struct call *call) {
    enter();
    unpaged_release(call->words[0]);
    leave(CUDA_SUCCESS);
    return call_driver(call);
}

HANDLE(create_flat, cuArrayCreate_v2);
HANDLE(create_solid, cuArray3DCreate_v2);
HANDLE(create_levels, cuMipmappedArrayCreate);
HANDLE(destroy, cuArrayDestroy);
HANDLE(destroy, cuMipmappedArrayDestroy);
