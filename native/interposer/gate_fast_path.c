/* This file hands out the flags of the gate's fast path, and disables that path. */
#include "gate_fast_path.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "interposer.h"

#define MAX_FLAGS 256 /* Later threads take the lock. */
#define FOR_EACH_FLAG(flag) for (struct gate_flag *flag = flags; flag < flags + MAX_FLAGS; flag++)

_Thread_local struct thread_state thread_state;

static struct gate_flag flags[MAX_FLAGS];
static atomic_size_t given;
static bool is_drained;

static long membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0); }

struct gate_flag *fast_path_new_flag(void) {
    long commands = membarrier(MEMBARRIER_CMD_QUERY);
    if (commands < 0 || !(commands & MEMBARRIER_CMD_PRIVATE_EXPEDITED)) return NULL;
    size_t number = given++;
    return number < MAX_FLAGS && !flags[number].is_disabled ? &flags[number] : NULL;
}

void fast_path_disable(void) {
    if (!flags->is_disabled) FOR_EACH_FLAG(flag) flag->is_disabled = true;
}

bool fast_path_drain(uint64_t deadline) {
    fast_path_disable();
    if (is_drained || !given) return true;
    if (membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) ||
        membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED))
        return false;
    FOR_EACH_FLAG(flag) {
        for (; flag->is_inside; sleep_us(POLL_US))
            if (now_ns() > deadline) return false;
    }
    return is_drained = true;
}
