/* The Overspill core: buffers whose pages move between two tiers, and a ring that stages them.
 *
 * The core is mechanism only. It decides nothing, and never calls into Python. Every function is
 * safe to call from any thread. This interface is private to the Python package that ships with it.
 *
 * A call that ends something takes the handle's address, clears it, and ignores a cleared one. So a
 * caller that is interrupted around the call can neither lose the handle nor use it twice.
 */
#ifndef OVERSPILL_H
#define OVERSPILL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define OVS_API __attribute__((visibility("default")))

/* The smallest page. Every page and buffer is a multiple of it. */
#define OVS_GRANULE ((size_t)2 << 20)
/* A slot's address equals its home's modulo this, so that kernels choose the same algorithm. */
#define OVS_ALIGNMENT ((size_t)512)
#define OVS_MOST_DEVICES 64

typedef enum {
    OVS_OK = 0,
    OVS_INVALID,     /* the caller broke the contract */
    OVS_NO_FAST,     /* over the budget, or the device is full */
    OVS_NO_SLOW,     /* over the host limit, or host memory or the disk is full */
    OVS_BUSY,        /* not now: work did not drain in time, or slots are in the way */
    OVS_UNSUPPORTED, /* this machine cannot page */
    OVS_FAILED,      /* the driver or the kernel refused a call */
    OVS_THREAD_BUSY, /* not now: another thread might launch work on a page that is unmapped */
} ovs_status;

typedef enum {
    OVS_FAST = 0,
    OVS_SLOW = 1,
    /* Resident, with a twin on the host. It leaves without a copy if its digest is unchanged, and a
     * move to OVS_BOTH brings the twin up to date. On the CPU it means OVS_FAST. */
    OVS_BOTH = 2,
} ovs_tier;

typedef struct ovs_space ovs_space;
typedef struct ovs_buffer ovs_buffer;
typedef struct ovs_slot ovs_slot;

typedef struct {
    uint64_t fast_bytes; /* resident pages and the ring */
    uint64_t slow_bytes; /* spilled pages and the pool */
    uint64_t peak_fast_bytes;
    uint64_t ring_bytes;
    uint64_t pool_bytes;
    uint64_t promoted_bytes;
    uint64_t demoted_bytes;
    uint64_t staged_bytes; /* what the ring fetched from the slow tier */
    uint64_t staging_ns;   /* from each ovs_ring_begin to the last fetch that followed it */
    uint64_t stall_ns;     /* how long users of slots waited for them; sampled on CUDA */
} ovs_counters;

typedef struct {
    ovs_buffer *buffer;
    uint64_t page;
    int32_t tier;
} ovs_change;

/* For a caller that holds a lock without which no other thread can begin a call that launches work.
 * The core then waits until all other threads are asleep. */
typedef struct {
    uint64_t patience_ms;
    const uint64_t *contexts; /* to drain, besides the space's */
    size_t context_count;
} ovs_threads;

/* The copy at `address` of a range of another buffer. Its first `owned` bytes are the newest. */
typedef struct {
    uint64_t address, offset, size, owned;
} ovs_piece;

/* Why the calling thread's last failed call failed. */
OVS_API const char *ovs_error(void);

/* --- Spaces: one device, one budget. --- */

/* `driver` is given to dlopen. `ordinal` is a CUDA ordinal, never an NVML index. */
OVS_API ovs_status ovs_open_cuda(const char *driver, int ordinal, uint64_t budget,
                                 uint64_t host_limit, ovs_space **out);
/* `fd` is an empty file that the space duplicates and then owns the contents of. */
OVS_API ovs_status ovs_open_cpu(int fd, uint64_t budget, ovs_space **out);
/* Frees all that is left in the space. If work does not drain, the space stays open. */
OVS_API ovs_status ovs_close(ovs_space **handle);
OVS_API void ovs_read_counters(ovs_space *space, ovs_counters *out);
/* The times may be behind. It calls no driver, and so cannot spoil another thread's capture. */
OVS_API void ovs_peek_counters(ovs_space *space, ovs_counters *out);
/* How long a move, a free or a close waits for work in flight before it answers OVS_BUSY. */
OVS_API void ovs_set_drain_timeout(ovs_space *space, uint64_t milliseconds);
/* It may be below what is resident. Then nothing more becomes so until enough has left. */
OVS_API void ovs_set_budget(ovs_space *space, uint64_t bytes);
OVS_API ovs_status ovs_drain(ovs_space *space);
/* The same for another context that can reach a CUDA space's pages. */
OVS_API ovs_status ovs_drain_context(ovs_space *space, uint64_t context);
OVS_API bool ovs_folder_is_ram(const char *path);

/* --- Buffers. --- */

/* Pages that start below `fast_bytes` are made resident. The last page may be short. */
OVS_API ovs_status ovs_alloc(ovs_space *space, uint64_t size, uint64_t page_size,
                             uint64_t fast_bytes, ovs_buffer **out);
/* A buffer of addresses alone, which ovs_grow fills page by page from its start. */
OVS_API ovs_status ovs_reserve(ovs_space *space, uint64_t capacity, uint64_t page_size,
                               ovs_buffer **out);
/* New pages that start below `fast_bytes` are resident. It waits for nothing. After a failure the
 * buffer keeps the pages that it got. */
OVS_API ovs_status ovs_grow(ovs_buffer *buffer, uint64_t size, uint64_t fast_bytes);
OVS_API ovs_status ovs_free(ovs_buffer **handle);
OVS_API uint64_t ovs_address(const ovs_buffer *buffer);
OVS_API int32_t ovs_page_tier(ovs_buffer *buffer, uint64_t page);

/* Moves a batch of distinct pages, draining once. Destinations are counted against the limits
 * before any source is let go. After a failure each page is whole, in one tier or the other.
 * No other thread may start work on these pages meanwhile. */
OVS_API ovs_status ovs_move(ovs_space *space, const ovs_change *changes, size_t count);

/* The same, once the other `threads` are asleep; NULL says that there are none. With `may_queue`,
 * pages that come in from a window may still be on their way when it returns. All later work in the
 * space's context waits for them, and ovs_await_moves makes the host wait. */
OVS_API ovs_status ovs_move_among(ovs_space *space, const ovs_change *changes, size_t count,
                                  bool may_queue, const ovs_threads *threads);
OVS_API ovs_status ovs_await_moves(ovs_space *space);

/* On CUDA, buffers that are made from now on reserve so many more addresses on each side. */
OVS_API void ovs_set_margin(ovs_space *space, uint64_t bytes);
/* Maps a buffer that has all its pages once more, at an address in its margin. */
OVS_API ovs_status ovs_repeat(ovs_buffer *buffer, uint64_t address);
/* `slots` has copies of pieces of `home`. This writes them back, frees the pages of `slots`, and
 * maps those of each piece in its copy's place until either buffer is freed. A copy must lie at its
 * offset modulo OVS_GRANULE, with addresses of its own for a page of `home` on each side. */
OVS_API ovs_status ovs_alias(ovs_buffer *slots, ovs_buffer *home, const ovs_piece *pieces,
                             size_t count, const ovs_threads *threads);

/* Lets the CPU reach a host page, until that leaves the host. `in_mirror` is for reading a twin
 * too, in a second range of addresses. `start` receives where the buffer then starts. */
OVS_API ovs_status ovs_expose(ovs_buffer *buffer, uint64_t page, bool in_mirror, uint64_t *start);

/* Creating host pages is ten times slower than filling them, so they can be created ahead.
 * Host pages that a move empties join the pool too. */
OVS_API ovs_status ovs_pool_add(ovs_space *space, uint64_t page_size);
OVS_API uint64_t ovs_pool_count(ovs_space *space, uint64_t page_size);
/* Gives back pages for as long as `kept` bytes are left. */
OVS_API ovs_status ovs_pool_trim(ovs_space *space, uint64_t kept);
/* Mapping a host page costs as much as filling it. From now on each new one keeps the mapping that
 * demotions copy to, which halves their cost for a space whose pages leave again and again. */
OVS_API void ovs_keep_windows(ovs_space *space);

/* A move calls `watcher` as each page starts and ends, with the fast bytes less those that are yet
 * to be filled. It holds the space's lock, so that must not call back. */
OVS_API void ovs_watch_moves(ovs_space *space, void (*watcher)(uint64_t fast_bytes));

/* On the CPU, touching a spilled page brings it into RAM. The core sweeps such pages out whenever
 * they exceed `bytes`; ovs_trim does so for one buffer at once. Neither does anything on CUDA. */
OVS_API void ovs_set_stray_limit(ovs_space *space, uint64_t bytes);
OVS_API ovs_status ovs_trim(ovs_buffer *buffer);

/* --- The ring: fetch ahead, acquire for a stream, release after use. One user at a time. --- */

/* Zero closes the ring. `arena` receives where slots lie, twice `capacity` long; or 0 on a back
 * end whose slots are the homes themselves. */
OVS_API ovs_status ovs_ring_resize(ovs_space *space, uint64_t capacity, uint64_t *arena);
/* Later fetches see what is now queued on `stream`, or on `every_stream`. */
OVS_API ovs_status ovs_ring_begin(ovs_space *space, void *stream, bool every_stream);
/* Starts fetching a range. `out` is NULL if unreleased slots leave too little room. */
OVS_API ovs_status ovs_ring_fetch(ovs_buffer *buffer, uint64_t offset, uint64_t size,
                                  ovs_slot **out);
/* Work queued on `stream` from now on can read the range at `address`. */
OVS_API ovs_status ovs_ring_acquire(ovs_slot *slot, void *stream, uint64_t *address);
/* The room is reused once the work now queued on the acquiring stream is done. */
OVS_API ovs_status ovs_ring_release(ovs_slot **handle);

/* --- Finding changed pages. --- */

typedef struct {
    uint64_t address, size;
} ovs_span;

/* `digests` receives four words for each page. `key` is 32 bytes longer than the largest, padded. */
OVS_API void ovs_hash(const uint32_t *key, const ovs_span *pages, size_t count, uint64_t *digests);

#define OVS_HASH_SPAN ((size_t)256 << 10)
#define OVS_HASH_THREADS 256

/* The kernel of `memory/hash.ptx`, and GPU memory for its three parameters. */
typedef struct {
    uint64_t function, key, spans, digests;
} ovs_hasher;

/* For a CUDA space. Without one no twin is known to be current, so each is copied again. */
OVS_API void ovs_set_hasher(ovs_space *space, ovs_hasher hasher);

/* --- Tracing. Without a journal, each of these does nothing. --- */

typedef enum {
    OVS_OPENED,  /* a space. size: its device, plus one; 0 for the CPU */
    OVS_BUDGET,  /* size */
    OVS_BUFFER,  /* value: its page size */
    OVS_VIEW,    /* value: the home of the buffer that is mapped here too */
    OVS_FREED,
    OVS_BORN,    /* a page. value: its tier */
    OVS_MOVED,   /* a page. value: its tier now */
    OVS_FLIPPED, /* the same, with no copy */
    OVS_PAUSED,  /* work stood still for a move */
    OVS_FETCHED, /* into a slot. value: the bytes that crossed the link */
    OVS_SENT,    /* from a slot. value: likewise */
    OVS_STALLED, /* work waited for a slot */
    OVS_NAMED,
    OVS_USED,    /* value: flags, which `memory/tracing.py` defines */
} ovs_happening;

#define OVS_USE_IS_GUESSED 1

typedef struct {
    uint64_t what, address, size, value;
    uint64_t start_ns, duration_ns; /* by the monotonic clock; a start of 0 stands for now */
} ovs_event;

typedef struct { /* followed by its name */
    ovs_event event;
    uint64_t space;
    uint32_t process, thread;
    uint64_t name_length;
} ovs_record;

/* Either path may be NULL. No other thread may be tracing meanwhile. */
OVS_API ovs_status ovs_trace_open(const char *journal, const char *nvtx_library);
OVS_API bool ovs_is_tracing(void);
/* `space` may be NULL if the address tells it, and `name` always. */
OVS_API void ovs_trace(const ovs_space *space, ovs_event event, const char *name);
OVS_API void ovs_range_push(const char *name);
OVS_API void ovs_range_pop(void);

/* --- For the interposer, whose spaces live in a program's contexts and share its addresses. --- */

/* Once, and early: it takes the loader's lock, under which a constructor may allocate later. */
OVS_API ovs_status ovs_load_guest_driver(const char *driver);
/* A CUDA space with no context. It can move and stage only while it is lodged in one. */
OVS_API ovs_status ovs_open_guest(int ordinal, uint64_t budget, ovs_space **out);
/* Leaves the present context, which must still exist, and enters `context` unless that is NULL. */
OVS_API ovs_status ovs_lodge(ovs_space *space, void *context);
/* Counts fast memory that is not paged against the budget, or with a negative size stops to. */
OVS_API ovs_status ovs_charge(ovs_space *space, int64_t bytes);
/* No lower than what the space pins now. */
OVS_API void ovs_set_host_limit(ovs_space *space, uint64_t bytes);
/* Frees without draining: the caller knows that no work can touch the buffer. */
OVS_API ovs_status ovs_discard(ovs_buffer **handle);
/* Lets another GPU read and write every buffer of the space, now and later. */
OVS_API ovs_status ovs_admit_peer(ovs_space *space, int device);
/* Maps a buffer once more, with no access, at addresses that the caller has reserved. The view
 * follows every move. The caller itself sets its access and unmaps it, and then tells the core. */
OVS_API ovs_status ovs_view_map(ovs_buffer *buffer, uint64_t address);
OVS_API void ovs_view_note_access(ovs_buffer *buffer, uint64_t address, int device, unsigned flags);
OVS_API void ovs_view_note_unmapped(ovs_buffer *buffer, uint64_t address);
/* ovs_ring_fetch for any range that stays mapped until its copy is done. */
OVS_API ovs_status ovs_ring_fetch_at(ovs_space *space, uint64_t address, uint64_t size,
                                     uint64_t spilled_bytes, ovs_slot **out);
/* Waits for every copy that the ring has queued. */
OVS_API ovs_status ovs_ring_settle(ovs_space *space);

/* --- An allocator for a framework's pool, which hands out the one address set beforehand. --- */

OVS_API void ovs_lend_next(uint64_t address);
OVS_API void *ovs_lend(size_t size, int device, void *stream);
OVS_API void ovs_unlend(void *address, size_t size, int device, void *stream);

#endif
