/* These are the callbacks of a pluggable allocator, such as PyTorch's. They run under the
 * framework's lock, so they only pass on an address that the same thread set beforehand. The buffer
 * behind that address is freed by its owner. */
#include "overspill.h"

static _Thread_local uint64_t next;

void ovs_allocator_set_next(uint64_t address) { next = address; }

void *ovs_allocator_malloc(size_t size, int device, void *stream) {
    (void)size, (void)device, (void)stream;
    void *address = (void *)next;
    next = 0;
    return address;
}

void ovs_allocator_free(void *address, size_t size, int device, void *stream) {
    (void)address, (void)size, (void)device, (void)stream;
}
