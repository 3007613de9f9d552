/* This file drains the GPU, and waits until no other thread can launch work, so that pages can be
 * unmapped for a moment.
 *
 * The caller holds a lock that other threads need to begin a native call: Python's GIL. Only a
 * thread that is already inside such a call can launch, or a library's own thread that was given
 * work. Either is done launching once it sleeps, unless it waits for the GPU or for another thread.
 * All threads must therefore be asleep at once, with the GPU idle.
 */
#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "backend.h"

#define DRAIN_SPIN_NS 200000
#define DRAIN_POLL_US 100
#define WAKING_US 200 /* A thread that slept until the GPU was done wakes within this time. */
#define MIN_DRAINS 3  /* The first drain may use up the whole timeout. */
#define A_THREAD_RUNS UINT64_MAX

/* Record an event that completes when all work queued so far, on any stream, is done. A driver
 * older than CUDA 12.5 can only wait for that work here, without a time limit. */
static ovs_status mark(struct cuda_space *cuda, CUcontext context, CUevent context_event) {
    if (cuda->driver.cuCtxRecordEvent) return CU(cuda, cuCtxRecordEvent, context, context_event);
    return cuda_check(cuda, "cuCtxSynchronize", cuda->driver.cuCtxSynchronize());
}

ovs_status cuda_record_context_event(struct cuda_space *cuda) {
    return mark(cuda, cuda->context, cuda->context_event);
}

static ovs_status drain_with(ovs_space *space, CUcontext context, CUevent context_event) {
    struct cuda_space *cuda = cuda_of(space);
    TRY(mark(cuda, context, context_event));
    for (uint64_t start = now_ns();;) {
        CUresult result = cuda->driver.cuEventQuery(context_event);
        if (result != CUDA_ERROR_NOT_READY) return cuda_check(cuda, "cuEventQuery", result);
        uint64_t waited = now_ns() - start;
        if (waited / 1000000 >= space->drain_timeout_ms)
            return fail(OVS_BUSY, "work on the GPU was still running after %" PRIu64 " ms",
                        space->drain_timeout_ms);
        if (waited > DRAIN_SPIN_NS) sleep_us(DRAIN_POLL_US);
    }
}

ovs_status cuda_drain(ovs_space *space) {
    return drain_with(space, cuda_of(space)->context, cuda_of(space)->context_event);
}

ovs_status cuda_drain_context(struct cuda_space *cuda, uint64_t handle) {
    CUcontext context = (CUcontext)handle;
    CUevent context_event;
    TRY(CU(cuda, cuCtxPushCurrent_v2, context));
    ovs_status status = CU(cuda, cuEventCreate, &context_event, CU_EVENT_DISABLE_TIMING);
    if (!status) {
        status = drain_with(&cuda->base, context, context_event);
        CU_UNDO(cuda, cuEventDestroy_v2, context_event);
    }
    CU_UNDO(cuda, cuCtxPopCurrent_v2, &context);
    return status;
}

ovs_status ovs_drain_context(ovs_space *space, uint64_t context) {
    TRY(space_enter(space));
    return space_leave(space, cuda_drain_context(cuda_of(space), context));
}

/* A thread that has exited since it was listed counts as awake, until the next listing. */
static bool is_asleep(DIR *tasks, uint64_t id) {
    char text[128];
    snprintf(text, sizeof text, "%u/stat", (unsigned)id);
    int fd = openat(dirfd(tasks), text, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return false;
    ssize_t length = read(fd, text, sizeof text - 1);
    close(fd);
    text[length > 0 ? length : 0] = 0;
    const char *name_end = strrchr(text, ')');
    return name_end && (!strncmp(name_end, ") S", 3) || !strncmp(name_end, ") Z", 3));
}

/* Return a thread's CPU time. The clock id is the one that pthread_getcpuclockid would give. */
static uint64_t cpu_ns(uint64_t id) {
    struct timespec time = {0};
    clock_gettime((clockid_t)(~(unsigned)id << 3 | 6), &time);
    return (uint64_t)time.tv_sec * 1000000000u + (uint64_t)time.tv_nsec;
}

/* Return the CPU time that the other threads have used so far, if all of them are asleep.
 *
 * Reading the threads' states is most of the cost. The first sample skips that where clocks are
 * exact, since a thread that is awake then has used more time when it is later found asleep.
 */
static uint64_t time_if_asleep(bool is_first) {
    DIR *tasks = opendir("/proc/self/task");
    if (!tasks) return A_THREAD_RUNS;
    uint64_t self = (uint64_t)syscall(SYS_gettid), sum = 0;
    bool skips_states = is_first && cpu_ns(self) != cpu_ns(self);
    for (struct dirent *task; sum != A_THREAD_RUNS && (task = readdir(tasks));) {
        uint64_t id = strtoull(task->d_name, NULL, 10);
        if (!id || id == self) continue;
        sum = skips_states || is_asleep(tasks, id) ? sum + cpu_ns(id) : A_THREAD_RUNS;
    }
    closedir(tasks);
    return sum;
}

/* Equal times in two samples show that no thread ran between them, which is when the GPU
 * drained. */
ovs_status cuda_quiesce(ovs_space *space, const ovs_threads *threads) {
    if (!threads) return cuda_drain(space);
    uint64_t deadline = now_ns() + threads->timeout_ms * 1000000;
    for (uint64_t before = A_THREAD_RUNS, samples = 0, drains = 0;; sleep_us(WAKING_US)) {
        uint64_t now = time_if_asleep(!samples++);
        if (now != A_THREAD_RUNS && now == before) return OVS_OK;
        if (now_ns() > deadline && (now == A_THREAD_RUNS || drains >= MIN_DRAINS))
            return fail(OVS_THREAD_BUSY, "another thread is still running in a native call");
        if ((before = now) == A_THREAD_RUNS) continue;
        drains++;
        TRY(cuda_drain(space));
        for (size_t i = 0; i < threads->context_count; i++)
            TRY(cuda_drain_context(cuda_of(space), threads->contexts[i]));
    }
}
