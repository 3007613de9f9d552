/* This file pauses a tenant. Its calls wait in front of the gate for its time slice, for its pages,
 * or for a resume. The pause is separate from the gate, so that pages can move during it. */
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "interposer.h"
#include "gate_fast_path.h"

#define RECHECK_NS (50 * MILLISECOND_NS)

static atomic_uint paused, waiters;
static atomic_bool is_enabled, has_called, is_asleep;

void pause_enable(void) {
    fast_path_disable();
    is_asleep = is_enabled = true;
}

/* Pages cannot move during a capture, so a capture must be allowed to run to its end. */
static void wait_for_resume(void) {
    const struct timespec recheck = {0, RECHECK_NS};
    waiters++;
    while (paused && !any_capture())
        syscall(SYS_futex, &paused, FUTEX_WAIT_PRIVATE, 1, &recheck, NULL, 0);
    has_called = true;
    waiters--;
}

void pause_wait(void) {
    if (!atomic_load_explicit(&is_enabled, memory_order_relaxed) || thread_state.depth ||
        has_entered())
        return;
    atomic_store_explicit(&has_called, true, memory_order_relaxed);
    if (atomic_load_explicit(&is_asleep, memory_order_relaxed)) {
        enter();
        if (atomic_exchange(&is_asleep, false)) lease_wake();
        leave(CUDA_SUCCESS);
    }
    if (atomic_load_explicit(&paused, memory_order_relaxed)) wait_for_resume();
}

bool is_paused(void) { return paused; }

void pause_set(bool pauses) {
    if (atomic_exchange(&paused, pauses) && !pauses)
        syscall(SYS_futex, &paused, FUTEX_WAKE_PRIVATE, INT32_MAX, NULL, NULL, 0);
}

bool program_is_active(void) {
    bool calls = waiters || atomic_exchange(&has_called, false);
    bool works = any_work_queued(calls) || calls;
    is_asleep = !works;
    return works;
}
