/* This file refuses to export paged memory, as CUDA IPC would. Another process or a network card
 * would keep the physical pages, and miss a move. NCCL takes the refusal as a cue to use its own
 * buffers. */
#include "interposer.h"

/* `which` is the argument that names the memory, by its address or by its handle. */
static CUresult refuse_if_paged(const struct call *call, size_t which) {
    bool has_a_fallback = called_for_communication();
    lock();
    bool paged = range_at(call->words[which]);
    if (paged && record_diagnostic(DIAGNOSTIC_SHARING_REFUSED, 0) && !has_a_fallback)
        warn_user(
            "this program tried to share GPU memory with another process or device (CUDA IPC, as "
            "torch.multiprocessing does for CUDA tensors). Paged memory cannot be shared. Send the "
            "data through CPU memory, or run the program without Overspill.");
    unlock();
    return paged ? CUDA_ERROR_NOT_SUPPORTED : call_driver(call);
}

static CUresult by_second(const struct call *call) { return refuse_if_paged(call, 1); }
static CUresult by_third(const struct call *call) { return refuse_if_paged(call, 2); }
static CUresult by_fourth(const struct call *call) { return refuse_if_paged(call, 3); }

HANDLE(by_second, cuIpcGetMemHandle);
HANDLE(by_second, cuMemExportToShareableHandle);
HANDLE(by_second, cuMemGetHandleForAddressRange);
HANDLE(by_second, cuMemPoolExportPointer);
HANDLE(by_third, cuMulticastBindAddr);
HANDLE(by_third, cuMulticastBindMem);
HANDLE(by_fourth, cuLogicalEndpointBindAddr);
HANDLE(by_fourth, cuLogicalEndpointBindMem);
HANDLE(by_fourth, cuMulticastBindAddr_v2);
HANDLE(by_fourth, cuMulticastBindMem_v2);
