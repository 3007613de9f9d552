/* This file hashes resident pages on the GPU, to prove that a host copy is still current. */
#include <stdlib.h>

#include "backend.h"

void ovs_set_hasher(ovs_space *space, ovs_hasher hasher) {
    pthread_mutex_lock(&space->lock);
    cuda_of(space)->hasher = hasher;
    pthread_mutex_unlock(&space->lock);
}

uint64_t *cuda_digest(const struct page *page) {
    struct cuda_space *cuda = cuda_of(page->buffer->space);
    const struct driver *driver = &cuda->driver;
    ovs_hasher *hasher = &cuda->hasher;
    size_t count = page->frame.size / OVS_HASH_SPAN, size = digest_size(page);
    ovs_span *spans = hasher->function ? malloc(count * sizeof *spans) : NULL;
    uint64_t *digest = spans ? malloc(size) : NULL;
    bool failed = !digest;
    if (digest) {
        for (size_t i = 0; i < count; i++)
            spans[i] = (ovs_span){page->address + i * OVS_HASH_SPAN, OVS_HASH_SPAN};
        void *parameters[] = {&hasher->key, &hasher->spans, &hasher->digests};
        CUstream stream = cuda->copy_stream;
        size_t spans_size = count * sizeof *spans;
        failed = driver->cuMemcpyAsync(hasher->spans, (CUdeviceptr)spans, spans_size, stream) ||
                 driver->cuMemsetD8Async(hasher->digests, 0, size, stream) ||
                 driver->cuLaunchKernel((CUfunction)hasher->function, (unsigned)count, 1, 1,
                                        OVS_HASH_THREADS, 1, 1, 0, stream, parameters, NULL) ||
                 driver->cuMemcpyAsync((CUdeviceptr)digest, hasher->digests, size, stream) ||
                 driver->cuStreamSynchronize(stream);
        if (failed) cuda_copier.settle(&cuda->base);
    }
    free(spans);
    if (failed) free(digest);
    return failed ? NULL : digest;
}
