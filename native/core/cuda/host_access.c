/* This file gives the CPU access to host pages. Only the pages that it asks for get it, since that
 * is one more mapping to make and to tear down. */
#include "backend.h"

static ovs_status grant_cpu_access(struct cuda_space *cuda, uint64_t address, size_t size) {
    const CUmemAccessDesc access[] = {
        {cuda->location[OVS_FAST], CU_MEM_ACCESS_FLAGS_PROT_READWRITE},
        {cuda->location[OVS_SLOW], CU_MEM_ACCESS_FLAGS_PROT_READWRITE},
    };
    return CU(cuda, cuMemSetAccess, address, size, access, 2);
}

ovs_status cuda_expose(const struct page *page) {
    return grant_cpu_access(cuda_of(page->buffer->space), page->address, page->frame.size);
}

static uint64_t in_mirror(const struct page *page) {
    return page->buffer->mirror + (page->address - page->buffer->address);
}

ovs_status cuda_mirror(const struct page *page) {
    ovs_buffer *buffer = page->buffer;
    struct cuda_space *cuda = cuda_of(buffer->space);
    if (!buffer->mirror) {
        CUdeviceptr mirror;
        TRY(CU(cuda, cuMemAddressReserve, &mirror, buffer->capacity, 0, 0, 0));
        buffer->mirror = mirror;
    }
    const struct frame *frame = page->host_copy.size ? &page->host_copy : &page->frame;
    TRY(CU(cuda, cuMemMap, in_mirror(page), frame->size, 0, frame->handle, 0));
    ovs_status status = grant_cpu_access(cuda, in_mirror(page), frame->size);
    if (status) cuda_unmirror(page);
    return status;
}

void cuda_unmirror(const struct page *page) {
    CU_UNDO(cuda_of(page->buffer->space), cuMemUnmap, in_mirror(page), page->frame.size);
}
