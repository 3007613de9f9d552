/* Kernel launches. */
#include "interposer.h"

/* `at` is the position of the list of parameters. A launch never waits to be sampled. */
static CUresult launch(const struct call *call, word function, size_t at, bool has_extra) {
    static struct pointers pointers;
    CUresult result = gated(call);
    if (result || !is_sampling() || !try_lock()) return result;
    pointers.count = 0;
    find_pointers((CUfunction)function, (void **)call->words[at],
                  has_extra ? (void **)call->words[at + 1] : NULL, &pointers);
    count_hits(&pointers);
    unlock();
    return result;
}

static CUresult plain(const struct call *call) { return launch(call, call->words[0], 9, true); }
static CUresult extended(const struct call *call) { return launch(call, call->words[1], 2, true); }

static CUresult cooperative(const struct call *call) {
    return launch(call, call->words[0], 9, false);
}

HANDLE_PTSZ(plain, cuLaunchKernel);
HANDLE_PTSZ(extended, cuLaunchKernelEx);
HANDLE_PTSZ(cooperative, cuLaunchCooperativeKernel);
