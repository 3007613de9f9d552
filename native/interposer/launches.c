/* Kernel launches. */
#include "interposer.h"
#include "lanes.h"

/* `at` is the position of the list of parameters. A launch never waits to be sampled. */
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

/* Nothing is sampled or watched while the lanes are open. */
#define BY_LANE(symbol)                                        \
    if (lane_enter()) {                                        \
        CUresult result = real_##symbol(PASS_WORDS);           \
        lane_leave();                                          \
        if (result != CUDA_ERROR_OUT_OF_MEMORY) return result; \
    }
#define HANDLE_LAUNCH(handler, symbol)              \
    HANDLE_AFTER(BY_LANE(symbol), handler, symbol); \
    HANDLE_AFTER(BY_LANE(symbol##_ptsz), handler, symbol##_ptsz)

HANDLE_LAUNCH(plain, cuLaunchKernel);
HANDLE_LAUNCH(extended, cuLaunchKernelEx);
HANDLE_LAUNCH(cooperative, cuLaunchCooperativeKernel);
