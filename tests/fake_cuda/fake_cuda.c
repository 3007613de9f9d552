/* A strict stand-in for libcuda, for one thread. It proves logic, never speed.
 *
 * Pages are memfds. Queued work runs as late as it may, in a seeded random order across streams,
 * so a missing wait shows up as wrong bytes. What the real driver would fault on, this aborts on.
 */
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cuda_driver.h"

#define GRANULE ((size_t)2 << 20)
#define MOST 4096
#define INVALID_VALUE 1
#define NOT_PERMITTED 800
#define UNKNOWN 999

#define DECLARE(symbol, parameters) CUresult symbol parameters;
CUDA_REQUIRED_CALLS(DECLARE)
CUDA_OPTIONAL_CALLS(DECLARE)

/* --- What tests set and read. --- */

long fake_calls;             /* calls so far */
long fake_fail_from = -1;    /* the first call to fail, counted like fake_calls */
long fake_fail_count = 1;    /* how many in a row */
int fake_fail_code = UNKNOWN;
int fake_refused_locations;  /* a bit for each CUmemLocationType */
CUdeviceptr fake_unmappable; /* an address at which every mapping fails */
int fake_stuck;              /* queued work makes no progress */
unsigned fake_seed;
long fake_live_objects;      /* handles, reservations, mappings, streams, events and contexts */
long fake_live_bytes[2];     /* on the device, on the host */
long fake_memory_calls;      /* virtual memory calls and event creations */
long fake_host_waits;

/* --- State. --- */

struct range {
    CUdeviceptr start;
    size_t size;
    bool accessible;
};

struct allocation {
    int fd, on_host;
    size_t size;
};

struct moment { /* one recording of an event */
    int references, pending;
    long time;
};

struct work {
    struct work *next;
    CUdeviceptr to, from; /* a copy, */
    size_t size;
    struct moment *signal, *wait; /* or one of these */
};

struct CUstream_st {
    struct work *first, *last;
};

struct CUevent_st {
    struct moment *moment;
    bool timed;
};

static struct range reservations[MOST], mappings[MOST];
static size_t reservation_count, mapping_count;
static struct CUstream_st default_stream;
static CUstream streams[MOST] = {&default_stream};
static size_t stream_count = 1;
static int context_depth;
static long clock_us;

static void require(bool condition, const char *violation) {
    if (condition) return;
    fprintf(stderr, "fake libcuda: %s\n", violation);
    abort();
}

static bool overlaps(CUdeviceptr a, size_t a_size, CUdeviceptr b, size_t b_size) {
    return a < b + b_size && b < a + a_size;
}

static struct range *find(struct range *ranges, size_t count, CUdeviceptr start, size_t size) {
    for (size_t i = 0; i < count; i++)
        if (overlaps(ranges[i].start, ranges[i].size, start, size)) return &ranges[i];
    return NULL;
}

/* Addresses outside every reservation are the test's own memory. */
static void require_accessible(CUdeviceptr at, size_t size) {
    if (!find(reservations, reservation_count, at, size)) return;
    for (CUdeviceptr end = at + size; at < end;) {
        struct range *mapping = find(mappings, mapping_count, at, 1);
        require(mapping, "access to an unmapped address");
        require(mapping->accessible, "access before cuMemSetAccess");
        at = mapping->start + mapping->size;
    }
}

/* --- Running queued work. --- */

static void let_go(struct moment *moment) {
    if (moment && !--moment->references) free(moment);
}

static bool run_one(void) {
    size_t start = (size_t)rand_r(&fake_seed);
    for (size_t i = 0; i < stream_count && !fake_stuck; i++) {
        CUstream stream = streams[(start + i) % stream_count];
        struct work *work = stream->first;
        if (!work || (work->wait && work->wait->pending)) continue;
        if (work->size) memcpy((void *)work->to, (void *)work->from, work->size);
        clock_us += (long)(work->size >> 14);
        if (work->signal && !--work->signal->pending) work->signal->time = clock_us;
        let_go(work->signal);
        let_go(work->wait);
        stream->first = work->next;
        free(work);
        return true;
    }
    return false;
}

static void queue(CUstream stream, struct work work) {
    if (!stream) stream = &default_stream;
    struct work *node = malloc(sizeof *node);
    *node = work;
    if (work.signal) work.signal->references++, work.signal->pending++;
    if (work.wait) work.wait->references++;
    *(stream->first ? &stream->last->next : &stream->first) = node;
    stream->last = node;
}

static struct moment *record_anew(CUevent event) {
    let_go(event->moment);
    event->moment = calloc(1, sizeof *event->moment);
    event->moment->references = 1;
    return event->moment;
}

static bool is_complete(CUevent event) { return !event->moment || !event->moment->pending; }

static CUresult begin_call(void) {
    long call = fake_calls++;
    if (rand_r(&fake_seed) % 8 == 0) run_one();
    bool fails = fake_fail_from >= 0 && call >= fake_fail_from &&
                 call < fake_fail_from + fake_fail_count;
    return fails ? (CUresult)fake_fail_code : CUDA_SUCCESS;
}

#define CALL()                          \
    do {                                \
        CUresult failure = begin_call(); \
        if (failure) return failure;    \
    } while (0)

#define CALL_IN_CONTEXT()                                       \
    do {                                                        \
        require(context_depth > 0, "no context is current");    \
        CALL();                                                 \
    } while (0)

/* --- Devices and contexts. --- */

CUresult cuInit(unsigned flags) {
    CALL();
    return flags ? INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult result, const char **name) {
    *name = result == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
            : result == NOT_PERMITTED          ? "CUDA_ERROR_NOT_PERMITTED"
                                               : "CUDA_ERROR_UNKNOWN";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    CALL();
    *device = ordinal;
    return ordinal ? INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    CALL();
    *value = attribute == CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID ? -1 : 1;
    return device ? INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    (void)device;
    CALL();
    *context = (CUcontext)&context_depth;
    fake_live_objects++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    (void)device;
    CALL();
    fake_live_objects--;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    require(context == (CUcontext)&context_depth, "no such context");
    CALL();
    context_depth++, fake_live_objects++;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    CALL_IN_CONTEXT();
    *context = (CUcontext)&context_depth;
    context_depth--, fake_live_objects--;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    CALL_IN_CONTEXT();
    fake_host_waits++;
    for (size_t i = 0; i < stream_count; i++)
        while (streams[i]->first) require(run_one(), "deadlock");
    return CUDA_SUCCESS;
}

#ifndef OLD_DRIVER
CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
    (void)context;
    CALL_IN_CONTEXT();
    struct moment *moment = record_anew(event);
    for (size_t i = 0; i < stream_count; i++) queue(streams[i], (struct work){.signal = moment});
    return CUDA_SUCCESS;
}
#endif

/* --- Virtual memory. --- */

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    CALL_IN_CONTEXT();
    require(size && size % GRANULE == 0 && !alignment && !hint && !flags, "a bad reservation");
    require(reservation_count < MOST, "too many reservations");
    void *start = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = (CUdeviceptr)start;
    reservations[reservation_count++] = (struct range){*address, size, false};
    fake_live_objects++, fake_memory_calls++;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    CALL();
    struct range *range = find(reservations, reservation_count, address, size);
    require(range && range->start == address && range->size == size, "a partial free of addresses");
    require(!find(mappings, mapping_count, address, size), "freeing addresses that are mapped");
    munmap((void *)address, size);
    *range = reservations[--reservation_count];
    fake_live_objects--, fake_memory_calls++;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    CALL_IN_CONTEXT();
    require(size && size % GRANULE == 0 && !flags, "a bad allocation");
    require(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED, "an allocation that is not pinned");
    require(properties->location.id == 0, "no such device or NUMA node");
    if (fake_refused_locations >> properties->location.type & 1) return NOT_PERMITTED;
    struct allocation *allocation = malloc(sizeof *allocation);
    *allocation = (struct allocation){
        .fd = memfd_create("page", MFD_CLOEXEC),
        .on_host = properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE,
        .size = size,
    };
    require(allocation->fd >= 0 && !ftruncate(allocation->fd, (off_t)size), "out of memfds");
    *handle = (CUmemGenericAllocationHandle)allocation;
    fake_live_bytes[allocation->on_host] += (long)size;
    fake_live_objects++, fake_memory_calls++;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    CALL();
    struct allocation *allocation = (struct allocation *)handle;
    close(allocation->fd);
    fake_live_bytes[allocation->on_host] -= (long)allocation->size;
    free(allocation);
    fake_live_objects--, fake_memory_calls++;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    CALL();
    struct allocation *allocation = (struct allocation *)handle;
    if (address == fake_unmappable) return UNKNOWN;
    struct range *room = find(reservations, reservation_count, address, 1);
    require(room && address + size <= room->start + room->size, "mapping outside a reservation");
    require(!offset && !flags && size == allocation->size, "mapping part of a handle");
    require(!find(mappings, mapping_count, address, size), "mapping over a mapping");
    require(mapping_count < MOST, "too many mappings");
    mmap((void *)address, size, PROT_NONE, MAP_SHARED | MAP_FIXED, allocation->fd, 0);
    mappings[mapping_count++] = (struct range){address, size, false};
    fake_live_objects++, fake_memory_calls++;
    return CUDA_SUCCESS;
}

static struct range *whole_mapping(CUdeviceptr address, size_t size) {
    struct range *mapping = find(mappings, mapping_count, address, size);
    require(mapping && mapping->start == address && mapping->size == size, "a partial mapping");
    return mapping;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
                        size_t count) {
    CALL();
    require(count == 1 && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, "bad access");
    whole_mapping(address, size)->accessible = true;
    mprotect((void *)address, size, PROT_READ | PROT_WRITE);
    fake_memory_calls++;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    CALL();
    struct range *mapping = whole_mapping(address, size);
    for (size_t i = 0; i < stream_count; i++)
        for (struct work *work = streams[i]->first; work; work = work->next)
            require(!overlaps(work->to, work->size, address, size) &&
                        !overlaps(work->from, work->size, address, size),
                    "an unmap with work pending");
    mmap((void *)address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    *mapping = mappings[--mapping_count];
    fake_live_objects--, fake_memory_calls++;
    return CUDA_SUCCESS;
}

/* --- Streams and events. --- */

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    CALL_IN_CONTEXT();
    require_accessible(to, size);
    require_accessible(from, size);
    queue(stream, (struct work){.to = to, .from = from, .size = size});
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    CALL_IN_CONTEXT();
    require(flags == CU_STREAM_NON_BLOCKING, "a stream that waits for the default one");
    require(stream_count < MOST, "too many streams");
    streams[stream_count++] = *stream = calloc(1, sizeof **stream);
    fake_live_objects++;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream) {
    CALL();
    while (stream->first) require(run_one(), "deadlock");
    size_t i = 0;
    while (streams[i] != stream) i++;
    streams[i] = streams[--stream_count];
    free(stream);
    fake_live_objects--;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    CALL_IN_CONTEXT();
    fake_host_waits++;
    while ((stream ? stream : &default_stream)->first) require(run_one(), "deadlock");
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    CALL_IN_CONTEXT();
    queue(stream, (struct work){.wait = event->moment});
    return flags ? INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    CALL_IN_CONTEXT();
    *event = calloc(1, sizeof **event);
    (*event)->timed = !(flags & CU_EVENT_DISABLE_TIMING);
    fake_live_objects++, fake_memory_calls++;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event) {
    CALL();
    let_go(event->moment);
    free(event);
    fake_live_objects--;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    CALL_IN_CONTEXT();
    queue(stream, (struct work){.signal = record_anew(event)});
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    CALL();
    if (!is_complete(event)) run_one();
    return is_complete(event) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
    CALL();
    fake_host_waits++;
    while (!is_complete(event)) require(run_one(), "deadlock");
    return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    CALL();
    require(start->timed && end->timed && start->moment && end->moment, "an untimed event");
    if (!is_complete(start) || !is_complete(end)) return CUDA_ERROR_NOT_READY;
    *milliseconds = (float)(end->moment->time - start->moment->time) / 1000;
    return CUDA_SUCCESS;
}
