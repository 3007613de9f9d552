/* These macros define a wrapper, which is called in place of the driver's function of that name. */
#ifndef OVS_WRAP_H
#define OVS_WRAP_H

#include "driver.h"

struct entry {
    const char *name;
    void *wrapper;
    void **real;
};

/* The linker gathers the entries of every file into one table. */
#define LIST_ENTRY(symbol, wrapper)                                                        \
    static const struct entry entry_##symbol = {#symbol, wrapper, (void **)&real_##symbol}; \
    static const struct entry *listed_##symbol __attribute__((used, section("ovs_entries"))) = \
        &entry_##symbol

/* Begin a typed wrapper. Its body may call real_SYMBOL once it has called interposing(). */
#define WRAP(symbol, ...)                          \
    static CUresult (*real_##symbol)(__VA_ARGS__); \
    OVS_API CUresult symbol(__VA_ARGS__);          \
    LIST_ENTRY(symbol, symbol);                    \
    CUresult symbol(__VA_ARGS__)

/* On x86-64 and aarch64 each integer or pointer argument has a word to itself, and the caller
 * cleans up. Sixteen words therefore forward any call with no more, in every version of it. */
typedef uintptr_t word;
#define WORDS                                                                              \
    word w0, word w1, word w2, word w3, word w4, word w5, word w6, word w7, word w8, word w9, \
        word w10, word w11, word w12, word w13, word w14, word w15
#define PASS_WORDS w0, w1, w2, w3, w4, w5, w6, w7, w8, w9, w10, w11, w12, w13, w14, w15

struct call {
    CUresult (*function)(WORDS);
    word words[16];
};

static inline CUresult call_driver(const struct call *call) {
    const word *w = call->words;
    return call->function(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11],
                          w[12], w[13], w[14], w[15]);
}

/* Route every call of `symbol` to `CUresult handler(const struct call *)`. */
#define HANDLE(handler, symbol) HANDLE_AFTER(, handler, symbol)
#define HANDLE_AFTER(shortcut, handler, symbol)                      \
    static CUresult (*real_##symbol)(WORDS);                         \
    OVS_API CUresult words_##symbol(WORDS) __asm__(#symbol);         \
    CUresult words_##symbol(WORDS) {                                 \
        shortcut;                                                    \
        if (!interposing()) return real_##symbol(PASS_WORDS);        \
        return handler(&(struct call){real_##symbol, {PASS_WORDS}}); \
    }                                                                \
    LIST_ENTRY(symbol, words_##symbol)

/* These also route the variant for the per-thread default stream. */
#define HANDLE_PTSZ(handler, symbol) \
    HANDLE(handler, symbol);         \
    HANDLE(handler, symbol##_ptsz)
#define HANDLE_PTDS(handler, symbol) \
    HANDLE(handler, symbol);         \
    HANDLE(handler, symbol##_ptds)

static inline CUstream per_thread(CUstream stream) {
    return stream ? stream : CU_STREAM_PER_THREAD;
}

#endif
