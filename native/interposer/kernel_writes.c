/* This file works out which tracked weights a kernel may write.
 *
 * PyTorch's kernels, those of the NVIDIA libraries that it calls, and those that Inductor generates
 * are given the addresses of their outputs as arguments. Any other kernel could load an address
 * from memory, and so may write anywhere, unless the planner has read its schema or its code.
 */
#include <string.h>

#include "interposer.h"

#define CACHED_KERNELS 1024
#define MAX_PARAMETERS 64

enum write_scope { NOTHING, ITS_ARGUMENTS, BY_ITS_CALLER, ANYTHING };

struct kernel {
    CUfunction function;
    uint64_t unloads; /* A handle can name another kernel once its module is unloaded. */
    enum write_scope write_scope;
    bool has_sizes;
    uint16_t count, sizes[MAX_PARAMETERS];
};

static struct kernel cache[CACHED_KERNELS];
static atomic_flag cache_is_taken = ATOMIC_FLAG_INIT;
static _Atomic uint64_t unloads;
static _Thread_local bool is_trusted;

bool trusts_launches(void) { return is_trusted; }

bool ovs_run_trust_launches(bool trusts) {
    bool before = is_trusted;
    is_trusted = trusts;
    return before;
}

/* Look a kernel up in the cache, or store it there. A thread that finds the cache busy skips it. */
static bool exchange_with_cache(struct kernel *kernel, bool stores) {
    if (atomic_flag_test_and_set_explicit(&cache_is_taken, memory_order_acquire)) return false;
    struct kernel *entry = &cache[((uintptr_t)kernel->function * 0x9e3779b97f4a7c15u) >> 54];
    bool is_there = entry->function == kernel->function && entry->unloads == kernel->unloads;
    if (stores) *entry = *kernel;
    else if (is_there) *kernel = *entry;
    atomic_flag_clear_explicit(&cache_is_taken, memory_order_release);
    return is_there;
}

static enum write_scope write_scope_of(const char *name) {
    static const char *const generated[] = {"triton_poi_", "triton_red_", "triton_per_",
                                            "triton_tem_", "triton_for_", NULL};
    if (starts_with(name, "overspill_")) return NOTHING;
    if (starts_with_any(name, generated)) return ITS_ARGUMENTS;
    if (strstr(name, "nccl")) return ANYTHING; /* NCCL may be linked into PyTorch. */
    switch (launch_origin()) {
    case FROM_PYTORCH: return ITS_ARGUMENTS;
    case FROM_LIBRARY_FOR_PYTORCH:
    case FROM_LIBRARY: return BY_ITS_CALLER;
    default: return ANYTHING;
    }
}

/* A launch takes either a function's handle or a kernel's. */
static void describe(struct kernel *kernel) {
    CUfunction function = kernel->function;
    const char *name = NULL;
    bool is_function = !real.cuFuncGetName(&name, function);
    if (!is_function) real.cuKernelGetName(&name, (CUkernel)function);
    kernel->write_scope = name ? write_scope_of(name) : ANYTHING;
    while (name) {
        size_t offset, size, index = kernel->count;
        CUresult result =
            is_function ? real.cuFuncGetParamInfo(function, index, &offset, &size)
                        : real.cuKernelGetParamInfo((CUkernel)function, index, &offset, &size);
        kernel->has_sizes = result == CUDA_ERROR_INVALID_VALUE; /* There are no more parameters. */
        if (result || index == MAX_PARAMETERS || size > UINT16_MAX) return;
        kernel->sizes[kernel->count++] = (uint16_t)size;
    }
}

static bool writes_only_arguments(const struct kernel *kernel) {
    if (is_trusted || kernel->write_scope == ITS_ARGUMENTS) return true;
    return kernel->write_scope == BY_ITS_CALLER && launch_origin() == FROM_LIBRARY_FOR_PYTORCH;
}

void note_launch(CUfunction function, void **parameters, void **extra) {
    if (!is_watching()) return;
    struct kernel kernel = {.function = function, .unloads = unloads};
    if (!exchange_with_cache(&kernel, false)) {
        describe(&kernel);
        exchange_with_cache(&kernel, true);
    }
    if (kernel.write_scope == NOTHING) return;
    if (!kernel.has_sizes || !writes_only_arguments(&kernel)) {
        note_unknown_write();
    } else if (parameters) {
        for (size_t i = 0; i < kernel.count; i++)
            if (parameters[i]) note_pointers(parameters[i], kernel.sizes[i]);
    } else if (extra) {
        struct parameter_buffer buffer = parameter_buffer(extra);
        note_pointers(buffer.bytes, buffer.size);
    }
}

static CUresult unload(const struct call *call) {
    unloads++;
    return call_driver(call);
}

HANDLE(unload, cuLibraryUnload);
HANDLE(unload, cuModuleUnload);
