/* This file wraps kernel launches. */
#include "interposer.h"
#include "gate_fast_path.h"

/* Launch a kernel whose parameter list is argument `at`. A launch never waits to be sampled. */
static CUresult launch(const struct call *call, word function, size_t at, bool has_extra) {
    static struct pointers pointers;
    void **parameters = (void **)call->words[at];
    void **extra = has_extra ? (void **)call->words[at + 1] : NULL;
    CUresult result = gated(call);
    if (result) return result;
    note_launch((CUfunction)function, parameters, extra);
    if (!is_sampling() || !try_lock()) return result;
    pointers.count = 0;
    find_pointers((CUfunction)function, parameters, extra, &pointers);
    count_hits(&pointers);
    unlock();
    return result;
}

static CUresult plain(const struct call *call) { return launch(call, call->words[0], 9, true); }
static CUresult extended(const struct call *call) { return launch(call, call->words[1], 2, true); }

static CUresult cooperative(const struct call *call) {
    return launch(call, call->words[0], 9, false);
}

/* Nothing is sampled or tracked while the fast path is enabled. */
#define TRY_FAST_PATH(symbol)                                  \
    if (fast_path_enter()) {                                   \
        CUresult result = real_##symbol(PASS_WORDS);           \
        fast_path_leave();                                     \
        if (result != CUDA_ERROR_OUT_OF_MEMORY) return result; \
    }
#define HANDLE_LAUNCH(handler, symbol)                    \
    HANDLE_AFTER(TRY_FAST_PATH(symbol), handler, symbol); \
    HANDLE_AFTER(TRY_FAST_PATH(symbol##_ptsz), handler, symbol##_ptsz)

HANDLE_LAUNCH(plain, cuLaunchKernel);
HANDLE_LAUNCH(extended, cuLaunchKernelEx);
HANDLE_LAUNCH(cooperative, cuLaunchCooperativeKernel);
