/* This file tracks the stream captures in progress. Waiting for a context would invalidate them, so
 * nothing waits while there is one. */
#include <pthread.h>

#include "interposer.h"

static struct capture {
    CUstream stream; /* The capture began on this stream, and must end on it. */
    pthread_t thread;
    CUcontext context;
} *captures;
static atomic_size_t count;
static size_t capacity;

bool any_capture(void) { return count; }

bool is_capturing(CUstream stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    return count && (real.cuStreamIsCapturing(stream, &status) || status);
}

void captures_forget(CUcontext context) {
    for (size_t i = count; i--;)
        if (captures[i].context == context) captures[i] = captures[--count];
}

static void forget(CUstream stream) {
    for (size_t i = count; i--;)
        if (captures[i].stream == stream &&
            (stream != CU_STREAM_PER_THREAD || pthread_equal(captures[i].thread, pthread_self())))
            captures[i] = captures[--count];
}

/* The legacy stream cannot be captured, so a null stream here is the thread's own. */
static CUstream stream_of(const struct call *call) { return per_thread((CUstream)call->words[0]); }

static CUresult begin(const struct call *call) {
    lock();
    CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
    if (grow(&captures, count, &capacity, sizeof *captures)) result = call_driver(call);
    if (!result) {
        captures[count] = (struct capture){stream_of(call), pthread_self(), NULL};
        real.cuCtxGetCurrent(&captures[count++].context);
    }
    unlock();
    return result;
}

/* A call that fails may have ended the capture all the same. */
static CUresult end(const struct call *call) {
    lock();
    CUresult result = call_driver(call);
    if (!result || !is_capturing(stream_of(call))) forget(stream_of(call));
    unlock();
    return result;
}

static CUresult destroy(const struct call *call) {
    lock();
    CUresult result = call_driver(call);
    if (!result) forget(stream_of(call));
    unlock();
    return result;
}

HANDLE_PTSZ(begin, cuStreamBeginCapture);
HANDLE_PTSZ(begin, cuStreamBeginCapture_v2);
HANDLE_PTSZ(begin, cuStreamBeginCaptureToGraph);
HANDLE_PTSZ(begin, cuStreamBeginCaptureToCig);
HANDLE_PTSZ(begin, cuStreamBeginRecaptureToGraph);
HANDLE_PTSZ(end, cuStreamEndCapture);
HANDLE_PTSZ(end, cuStreamEndCaptureToCig);
HANDLE(destroy, cuStreamDestroy);
HANDLE(destroy, cuStreamDestroy_v2);
