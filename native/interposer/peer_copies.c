/* This file wraps plain copies. Between GPUs with no peer access, the driver routes a copy through
 * the host only for its own kind of allocation. For mapped pages it must be asked to, with
 * cuMemcpyPeer. */
#include "interposer.h"

static bool reaches(int ordinal, const struct allocation *alloc) {
    return ordinal == alloc->device->ordinal ||
           (ordinal < OVS_MOST_DEVICES && alloc->device->peers >> ordinal & 1);
}

static CUcontext context_of(const struct allocation *alloc) {
    if (alloc->heap->context) return alloc->heap->context;
    struct context *context = any_context_on(alloc->device->ordinal);
    return context ? context->handle : NULL;
}

/* Return whether the current GPU cannot reach both ends of a copy, and give their contexts. Memory
 * that the program mapped itself is left to the program. */
static bool needs_routing(const struct call *call, CUcontext ends[2]) {
    if (!several_devices()) return false;
    lock();
    const struct range *to = range_at(call->words[0]), *from = range_at(call->words[1]);
    struct context *current = current_context();
    bool needs =
        current && to && from && to->alloc->heap && from->alloc->heap &&
        !(reaches(current->ordinal, to->alloc) && reaches(current->ordinal, from->alloc)) &&
        (ends[0] = context_of(to->alloc)) && (ends[1] = context_of(from->alloc));
    unlock();
    return needs;
}

static CUresult copy(const struct call *call, void *routed, CUstream stream) {
    CUcontext ends[2];
    if (!needs_routing(call, ends)) return writes_8(call);
    const word *w = call->words;
    return writes_peer(&(struct call){
        routed, {w[0], (word)ends[0], w[1], (word)ends[1], w[2], (word)stream}});
}

static CUresult at_once(const struct call *call) { return copy(call, real.cuMemcpyPeer, NULL); }

static CUresult at_once_ptds(const struct call *call) {
    return copy(call, real.cuMemcpyPeerAsync, CU_STREAM_PER_THREAD); /* The host need not wait. */
}

static CUresult queued(const struct call *call) {
    return copy(call, real.cuMemcpyPeerAsync, (CUstream)call->words[3]);
}

static CUresult queued_ptsz(const struct call *call) {
    return copy(call, real.cuMemcpyPeerAsync, per_thread((CUstream)call->words[3]));
}

HANDLE(at_once, cuMemcpy);
HANDLE(at_once, cuMemcpyDtoD_v2);
HANDLE(at_once_ptds, cuMemcpy_ptds);
HANDLE(at_once_ptds, cuMemcpyDtoD_v2_ptds);
HANDLE(queued, cuMemcpyAsync);
HANDLE(queued, cuMemcpyDtoDAsync_v2);
HANDLE(queued_ptsz, cuMemcpyAsync_ptsz);
HANDLE(queued_ptsz, cuMemcpyDtoDAsync_v2_ptsz);
