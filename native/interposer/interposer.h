/* What the parts of the interposer share.
 *
 * One recursive lock guards all of it, and is taken before the gate is closed. A function declared
 * here needs that lock held, unless it says otherwise.
 */
#ifndef OVS_INTERPOSER_H
#define OVS_INTERPOSER_H

#include <stdatomic.h>
#include <string.h>

#include "../core/clock.h"
#include "run.h"
#include "wrap.h"

#define MIB ((uint64_t)1 << 20)
#define MILLISECOND_NS 1000000u
#define POLL_US 100
#define LARGEST_BATCH (512 * MIB)
#define LARGEST_REPAYMENT (8 * LARGEST_BATCH) /* if its host pages are ready */
#define LARGEST_REFILL (4 * LARGEST_BATCH)    /* the link idles between two */
/* The launcher makes this name a link to the real driver. */
#define REAL_DRIVER "libcuda_real.so"

static inline uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t excess(uint64_t a, uint64_t b) { return a > b ? a - b : 0; }
static inline uint64_t round_up(uint64_t n, uint64_t unit) { return (n + unit - 1) / unit * unit; }

static inline bool starts_with(const char *text, const char *start) {
    return !strncmp(text, start, strlen(start));
}

/* The list ends with NULL. */
static inline bool starts_with_any(const char *text, const char *const *starts) {
    while (*starts && !starts_with(text, *starts)) starts++;
    return *starts;
}

static inline void note_peak(uint64_t *peak, uint64_t now) {
    if (now > *peak) *peak = now;
}

struct device {
    int ordinal;
    ovs_space *space;
    struct account *account;
    uint64_t page_size;
    uint64_t mapped_bytes;  /* of all its areas */
    uint64_t spilled_bytes; /* of all its areas */
    uint64_t loose_bytes;   /* spilled, and for the launcher to place */
    uint64_t graph_bytes;   /* what the driver holds for graphs' own allocations */
    uint64_t graph_bytes_charged;
    uint64_t moving_ns;
    uint64_t peers;         /* a bit for each other GPU that can reach its pages */
    struct context *lodging;
    struct area *cache; /* newest first */
    bool has_news;      /* since the last survey */
    bool has_planner;
};

/* What a context or a pool has allocated. */
struct heap {
    struct device *device;
    CUcontext context; /* one of these two */
    CUmemoryPool pool;
    struct area *slabs;
    uint64_t used, peak_used, reserved, peak_reserved;
    uint64_t kept; /* how much may stay reserved while unused */
};

struct context {
    struct context *next;
    CUcontext handle;
    int ordinal;
    bool is_primary;
    struct heap heap;
    CUevent spare_events[64];
    size_t spare_count;
    CUevent marker; /* for the last work that it was given */
    bool is_done;   /* with that */
};

struct page {
    uint64_t last_hit; /* by the count of sampled launches; 0 for never */
    uint32_t hits, tail_hits, tail_offset;
    ovs_tier tier;
    bool claimed;
    bool was_evicted; /* for a tenant's terms, and not for being cold */
};

/* One buffer of the core. */
struct area {
    enum { AREA_WHOLE, AREA_SLAB, AREA_HANDLE, AREA_CACHED } kind;
    struct device *device;
    ovs_buffer *buffer;
    uint64_t address, size;
    uint64_t shown; /* the address that the program knows it by */
    uint64_t serial;
    uint64_t born; /* by the count of sampled launches */
    struct heap *heap;
    struct area *next; /* in a heap's slabs, or in the cache */
    bool was_fetched;  /* by the ring */
    union {
        struct {
            uint64_t requested;
            bool is_freed; /* but work may still use it */
        } whole;
        struct slab *slab;
        struct {
            unsigned references, views;
            CUmemAllocationProp properties;
        } handle;
        uint64_t cached_at;
    };
    size_t page_count;
    struct page pages[];
};

/* An area's home, or a view of it. */
struct range {
    uint64_t start;
    struct area *area;
};

struct spot {
    struct area *area;
    size_t index;
    uint64_t address; /* of the page, in the range that it was found in */
};

struct allocation {
    struct area *area;
    uint64_t address, size;
    bool is_freed;
};

/* --- entries.c: none needs the lock. --- */

extern struct real_driver {
#define DECLARE(symbol, parameters) CUresult(*symbol) parameters;
    OWN_CALLS(DECLARE)
#undef DECLARE
} real;

void resolve_entries(void);
bool has_ungated_calls(void);

/* --- state.c --- */

extern struct settings {
    uint64_t budget, budget_ppm; /* the second is of each card, and counts if it is not 0 */
    uint64_t likely_budget;      /* a tenant's, to size its pages by */
    uint64_t host_limit;
    uint64_t ram_reserve;
    uint64_t group_limit; /* of the tightest control group, or 0 */
    char *meminfo_path, *group_usage_path, *group_stat_path;
    char *pod_root; /* in a pod: where /proc and /sys are, with a slash at the end */
    char *launcher;
    char *agent, *leased_gpu; /* for a tenant: a socket's name, and a UUID's 32 digits */
} settings;

/* False in a child forked after CUDA started. Every wrapper asks first. */
bool interposing(void);
void lock(void);
bool try_lock(void);
void unlock(void);
/* The lock, for code that makes driver calls of its own: they cannot spoil another's capture. */
void enter(void);
CUresult leave(CUresult result);
/* Once the process is exiting, the driver may be gone. */
bool enter_unless_exiting(void);
/* Needs no lock. */
bool has_entered(void);
void start_thread(void *(*body)(void *));
struct ledger *ledger(void);
/* Returns whether it is the first of its kind. */
bool remark(enum remark kind, uint64_t bytes);
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Makes room for one more of `count` items. */
bool grow(void *array_address, size_t count, size_t *capacity, size_t item_size);

/* --- gate.c --- */

/* These two make the call, without the lock, and again after making room if it ran out. */
CUresult gated(const struct call *call);
CUresult retried(const struct call *call);
/* Until such a call is through, the room that was made is not for pages to come back to. */
bool driver_lacks_memory(void);
bool gate_close(uint64_t deadline);
void gate_open(void);

/* --- hold.c --- */

void hold_watch(void);
/* Without the lock: notes that the program has work, and waits while it is held. */
void hold_pass(void);
void hold_set(bool holds);
bool is_held(void);
/* Whether it has called, waited or had work queued since this was last asked. */
bool still_works(void);

/* --- lease.c: each does nothing, or sets no limit, unless that GPU is a tenant's. --- */

void lease_open(struct device *device);
void lease_forget(void);
void lease_wake(void);
void lease_report(void);
/* Asks for room for an allocation, and waits if that is on its way. */
void lease_ask(struct device *device, uint64_t bytes);
/* The same for memory that cannot spill, which no loan may hold. Returns how much of it may be. */
uint64_t lease_secure(struct device *device, uint64_t bytes);
/* The host pages that the pool must hold to repay the loan, were `more` resident. */
uint64_t lease_owed(const struct device *device, uint64_t more);
/* What it may have to give up: the loan, and what is resident of its pledge. */
uint64_t lease_at_stake(const struct device *device);
/* How much more could be born resident, by the host pages in the pool. */
uint64_t lease_room(const struct device *device);
uint64_t lease_host_limit(void);
uint64_t lease_pinned_by_others(void);
bool lease_lets_it_run(void);
bool lease_samples(void);
bool lease_pledges(void);

/* --- devices.c --- */

extern struct device *devices[OVS_MOST_DEVICES];
#define FOR_EACH_DEVICE(name)                        \
    for (int at_ = 0; at_ < OVS_MOST_DEVICES; at_++) \
        for (struct device *name = devices[at_]; name; name = NULL)

/* NULL if that GPU cannot page. */
struct device *device_open(int ordinal);
/* Needs no lock. */
bool several_devices(void);
bool device_admit_peer(struct device *device, int ordinal);
bool device_lodge(struct device *device);
ovs_counters device_counters(const struct device *device);
/* How much more could be resident. Unless `to_the_brim`, some of the card is left to the driver. */
uint64_t fast_room(struct device *device, bool to_the_brim);
void device_changed(struct device *device);

/* --- host.c --- */

/* The number on the file's first line that starts with `label`. */
uint64_t figure(const char *path, const char *label, uint64_t otherwise);
/* How much more the device may spill now. */
uint64_t host_room(struct device *device);
/* Pools so many, beyond what is owed. */
bool host_prepare(struct device *device, uint64_t bytes);

/* --- contexts.c --- */

/* A green context counts as its primary one. Each gives NULL if there is none. */
struct context *context_for(CUcontext handle);
struct context *current_context(void);
struct context *any_context_on(int ordinal);
CUevent event_take(struct context *context);
void event_return(struct context *context, CUevent event);
/* An event for all that is queued in the context. NULL during a capture, which that would spoil. */
CUevent mark_context(struct context *context);
/* Polls, since waiting for an event has no time limit. */
bool event_wait(CUevent event, uint64_t deadline_ns);
bool drain_contexts(uint64_t deadline_ns);
/* It hardly waits. `was_given_more` is since it was last asked. */
bool any_work_queued(bool was_given_more);

/* --- captures.c --- */

/* Needs no lock. */
bool any_capture(void);
bool is_capturing(CUstream stream);
void captures_forget(CUcontext context);

/* --- ranges.c --- */

extern struct range *ranges; /* by rising address */
extern size_t range_count;

bool range_add(uint64_t start, struct area *area);
void range_remove(uint64_t start);
/* The first that ends after `address`. */
size_t range_after(uint64_t address);
const struct range *range_at(uint64_t address);
bool spot_at(uint64_t address, struct spot *out);

/* --- areas.c --- */

/* A whole one, perhaps larger than asked for if it is for a heap. NULL if there is no room. A held
 * tenant that has none lets go of the lock until it is released, and tries again. */
struct area *area_take(struct device *device, uint64_t size, struct heap *heap);
/* Both need that no work can touch the area any more. */
void area_cache(struct area *area);
void area_destroy(struct area *area);
/* Waits for the ring's copies of it, which the program knows nothing of. */
void area_settle(struct area *area);
bool area_suits(const struct area *area, uint64_t size);
uint64_t page_bytes(const struct area *area, size_t index);
void page_set(struct area *area, size_t index, ovs_tier tier, bool claimed);
/* Drops what was cached before a time, except what a pool keeps. */
void cache_expire(struct device *device, uint64_t before_ns);
void cache_trim(struct heap *heap, uint64_t kept);
bool cache_clear(struct device *device);
uint64_t cached_fast_bytes(const struct device *device);

/* --- heap.c --- */

/* Returns 0 if there is no room. */
uint64_t heap_allocate(struct heap *heap, uint64_t size);
bool allocation_at(uint64_t address, struct allocation *out);
void allocation_mark_freed(const struct allocation *allocation);
/* Hands a freed allocation out again, if it suits that size. */
bool allocation_reuse(const struct allocation *allocation, uint64_t size);
void allocation_release(const struct allocation *allocation);
void heap_destroy(struct heap *heap);

/* --- frees.c --- */

/* Lets go of the lock while it waits. */
CUresult free_after_context(const struct allocation *allocation);
CUresult free_after_stream(const struct allocation *allocation, CUstream stream);
uint64_t reuse_on_stream(struct heap *heap, CUstream stream, uint64_t size);
void frees_collect(void);
/* Collects after waiting, with a time limit: for when the alternative is to spill. */
void frees_await(void);
/* Lets go of the lock until no thread waits in a free, so that a context can end. */
void frees_wait_out(void);
void frees_forget(struct context *context);

/* --- callers.c --- */

/* Without the lock: whether a library that shares its buffers with other processes is calling. */
bool called_for_communication(void);
/* Without the lock: whose code is making this launch. A library is one of NVIDIA's, like cuBLAS. */
enum origin { FROM_ELSEWHERE, FROM_PYTORCH, FROM_LIBRARY, FROM_LIBRARY_FOR_PYTORCH };
enum origin launch_origin(void);

/* --- writes.c and kernels.c: none needs the lock. Each is called once the work is queued. --- */

bool is_watching(void);
void note_write(uint64_t address, uint64_t size);
/* Takes every word of a kernel's argument for an address that the kernel writes at. */
void note_pointers(const void *bytes, size_t size);
void note_unknown_write(void);
void note_launch(CUfunction function, void **parameters, void **extra);
/* Afterwards nothing is known of the writes to the weights in that range. */
void forget_watches(uint64_t address, uint64_t size);
/* These make the call through the gate. The sized ones take an address, a source or a value, and a
 * count of elements with so many bits. */
CUresult writes_anywhere(const struct call *call);
CUresult writes_8(const struct call *call);
CUresult writes_16(const struct call *call);
CUresult writes_32(const struct call *call);
CUresult writes_peer(const struct call *call);

/* --- unpaged.c --- */

/* Without the lock: makes a call whose first argument receives a handle, and charges for it. */
CUresult allocate_unpaged(const struct call *call, int ordinal, uint64_t bytes, enum remark kind,
                          bool ends_with_context);
void unpaged_retain(uint64_t key);
void unpaged_release(uint64_t key);
void unpaged_map(uint64_t key, uint64_t address);
void unpaged_unmap(uint64_t address, uint64_t size);
void unpaged_forget(CUcontext context);
bool charge_unpaged(struct device *device, int64_t bytes);

/* --- group.c --- */

/* How much more a pod can pin, if all its processes have `pinned` so much. */
uint64_t group_room(uint64_t pinned);

/* --- mover.c --- */

/* Claimed pages move only `for_planner`. A promotion for which there is no room is left out. */
ovs_status move_pages(struct device *device, const struct move *moves, size_t count,
                      uint64_t drain_ms, bool for_planner);

/* --- room.c --- */

/* Demotes what was least recently hit until `bytes` more could be resident, if it can. */
void make_room(struct device *device, uint64_t bytes, bool claimed_too);
/* Without the lock: gives the driver memory that it lacked. */
bool relieve_driver(int attempt);
/* One batch toward a tenant's budget, from above or below. They leave the program held. */
ovs_status repay(struct device *device, uint64_t bytes);
ovs_status refill(struct device *device);
/* Pins some of the host pages that giving up `bytes` would lack. Returns whether it pinned any. */
bool pin_ahead(struct device *device, uint64_t bytes, uint64_t deadline_ns);

/* --- heat.c --- */

struct pointers {
    uint64_t *items;
    size_t count, capacity;
};

struct parameter_buffer {
    const void *bytes;
    size_t size;
};

/* These two need no lock. The first reads a launch's `extra` list. */
struct parameter_buffer parameter_buffer(void **extra);
bool is_sampling(void);
void resume_sampling(void);
void stop_sampling(void);
void find_pointers(CUfunction function, void **parameters, void **extra, struct pointers *into);
void count_hits(const struct pointers *pointers);
uint64_t sampled_launches(void);
/* The program has worked for so long since the last call. */
void watch_working_set(uint64_t worked_ns);
/* What was hit or born lately. Until enough has been sampled, that is everything. */
uint64_t working_bytes(const struct device *device);

/* --- service.c --- */

/* A socket with a path is the daemon's, and comes back when that restarts. */
static inline bool is_hosted(const char *name) { return name && *name == '/'; }
/* Returns a socket to a path, or to an abstract name of this user's, or -1. */
int connect_to(const char *name, int type);
void service_start(int ledger_fd);
void service_forget(void);

/* --- planner.c --- */

void announce_spilling(void);

#endif
