/* This is the gate's lock-free fast path, which is used while nothing has spilled or moved.
 *
 * A lock's atomic instructions wait for the driver's writes to the GPU, and each line of code or
 * data that a wrapper touches has left the cache since the last launch. Together that is 3% of a
 * launch. A thread therefore only says that it is inside, with a plain store to a flag of its own.
 * The first move disables the fast path for good, and has the kernel order those stores with
 * membarrier before it reads the flags.
 */
#ifndef OVS_GATE_FAST_PATH_H
#define OVS_GATE_FAST_PATH_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

struct gate_flag {
    _Alignas(128) atomic_bool is_inside;
    atomic_bool is_disabled;
};

extern _Thread_local struct thread_state {
    struct gate_flag *flag;
    unsigned depth; /* A profiler's callback can call the driver from inside a gated call. */
    bool is_initialized;
} thread_state __attribute__((tls_model("initial-exec")));

/* Return a flag for a new thread, or NULL if it must use the lock. */
struct gate_flag *fast_path_new_flag(void);
void fast_path_disable(void);
/* Disable the fast path, and return whether every thread had left it by the deadline. */
bool fast_path_drain(uint64_t deadline);

static inline void fast_path_leave(void) {
    thread_state.depth = 0;
    atomic_store_explicit(&thread_state.flag->is_inside, false, memory_order_release);
}

static inline bool fast_path_enter(void) {
    if (!thread_state.flag || thread_state.depth) return false;
    thread_state.depth = 1;
    atomic_store_explicit(&thread_state.flag->is_inside, true, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
    if (!atomic_load_explicit(&thread_state.flag->is_disabled, memory_order_relaxed)) return true;
    fast_path_leave();
    return false;
}

#endif
