// Points a CPU storage at memory that it does not own, in a way that lets it carry PyTorch's
// copy-on-write flag. On a GPU, a memory pool with an allocator of ours does that.
#include <c10/core/StorageImpl.h>

extern "C" void point_storage_at(c10::StorageImpl *storage, void *address, size_t size) {
    storage->set_data_ptr_noswap({address, address, [](void *) {}, c10::kCPU});
    storage->set_nbytes(size);
}
