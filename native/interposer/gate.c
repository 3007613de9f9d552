/* The gate. Every call that starts GPU work holds it shared, and a move closes it. */
#include <pthread.h>
#include <time.h>

#include "interposer.h"

#define RELIEF_ATTEMPTS 4

static pthread_rwlock_t gate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
/* A profiler's callback can call the driver from inside a call. */
static _Thread_local unsigned depth;

static void gate_enter(void) {
    if (!depth++) pthread_rwlock_rdlock(&gate);
}

static void gate_leave(void) {
    if (!--depth) pthread_rwlock_unlock(&gate);
}

bool gate_close(uint64_t milliseconds) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    uint64_t nanoseconds = (uint64_t)deadline.tv_nsec + milliseconds * MILLISECOND_NS;
    deadline.tv_sec += (time_t)(nanoseconds / 1000000000u);
    deadline.tv_nsec = (long)(nanoseconds % 1000000000u);
    if (depth || pthread_rwlock_timedwrlock(&gate, &deadline)) return false;
    depth++;
    return true;
}

void gate_open(void) { gate_leave(); }

static bool worth_retrying(CUresult result, int attempt) {
    return result == CUDA_ERROR_OUT_OF_MEMORY && attempt < RELIEF_ATTEMPTS && !depth &&
           relieve_driver(attempt);
}

CUresult gated(const struct call *call) {
    for (int attempt = 0;; attempt++) {
        gate_enter();
        CUresult result = call_driver(call);
        gate_leave();
        if (!worth_retrying(result, attempt)) return result;
    }
}

CUresult retried(const struct call *call) {
    for (int attempt = 0;; attempt++) {
        CUresult result = call_driver(call);
        if (!worth_retrying(result, attempt)) return result;
    }
}
