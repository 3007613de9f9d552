/* What the parts of the core share: the page table, and the contract of a back end. */
#ifndef OVS_CORE_H
#define OVS_CORE_H

#include <pthread.h>
#include <sys/types.h>

#include "clock.h"
#include "overspill.h"

/* Physical memory for one page. */
struct frame {
    uint64_t handle;
    size_t size;
    ovs_tier tier;
    uint64_t window; /* where it stays mapped for copies, or 0 */
};

struct page {
    ovs_buffer *buffer;
    uint64_t address;
    struct frame frame;
    struct frame twin; /* of size 0 if there is none */
    uint64_t *digest;  /* of what the twin holds, or NULL if that is unknown */
    bool mapped, is_exposed, is_mirrored;
};

struct ovs_buffer {
    ovs_space *space;
    ovs_buffer *next, *previous;
    uint64_t address;
    uint64_t mirror; /* 0 until a page is shown there */
    size_t size, page_size;
    size_t capacity; /* the addresses that it may grow into */
    size_t margin;   /* further addresses on each side */
    size_t slots; /* unreleased slots that were fetched from here */
    void *detail; /* the back end's */
    size_t page_count;
    struct page pages[];
};

/* One page on its way to the other tier. */
struct transfer {
    struct page *page;
    struct frame destination;
    ovs_tier wanted;
    bool was_twin;   /* the destination */
    bool is_current; /* that twin, which then needs no copy */
    bool is_early;   /* it is swapped in before it is filled, from the old frame's window */
    bool may_queue;  /* then the host is unlikely to wait for it, and it records no event */
    bool is_swapped; /* then `destination` is the old frame */
    uint64_t window; /* where the destination is mapped for this copy alone */
    void *copied;    /* an event */
};

/* Each back end's slot begins with this. */
struct ovs_slot {
    ovs_space *space;
    uint64_t home, size, spilled_bytes;
    ovs_buffer *buffer; /* NULL if it was fetched by address */
    size_t offset;
};

/* All are called with the space's lock held. A call that fails leaves nothing behind. Calls that
 * return void undo something: they retry, since there is no other way back. */
struct backend {
    ovs_status (*enter)(ovs_space *);
    void (*leave)(ovs_space *);
    ovs_status (*drain)(ovs_space *);
    void (*close)(ovs_space *); /* frees the space itself, without the lock */

    ovs_status (*reserve)(ovs_buffer *);
    void (*unreserve)(ovs_buffer *);
    ovs_status (*extend)(ovs_buffer *, size_t size); /* optional: before it grows to that size */
    ovs_status (*create)(ovs_space *, struct frame *);
    void (*destroy)(ovs_space *, const struct frame *);
    ovs_status (*map)(const struct page *);
    ovs_status (*unmap)(const struct page *);
    ovs_status (*trim)(ovs_buffer *); /* optional */

    /* NULL where the CPU reaches every page. */
    ovs_status (*expose)(const struct page *);
    ovs_status (*mirror)(const struct page *);
    void (*unmirror)(const struct page *);

    const struct copier *copier; /* NULL where both tiers are the same bytes */
    const struct ring_backend *ring;
};

struct copier {
    ovs_status (*prepare)(struct transfer *);
    ovs_status (*start)(struct transfer *);
    ovs_status (*finish)(struct transfer *);
    bool (*hold_back)(struct transfer *); /* all later work waits for this copy, if it can */
    void (*settle)(ovs_space *); /* waits for every started copy */
    void (*dispose)(struct transfer *);
    ovs_status (*quiesce)(ovs_space *, const ovs_threads *); /* drains, with those threads asleep */
    uint64_t *(*digest)(const struct page *); /* after every started copy; NULL if it fails */
};

struct ring_backend {
    ovs_status (*open)(ovs_space *, size_t capacity, uint64_t *arena);
    void (*close)(ovs_space *);
    ovs_status (*begin)(ovs_space *, void *stream, bool every_stream);
    ovs_status (*fetch)(const ovs_slot *range, ovs_slot **out);
    ovs_status (*acquire)(ovs_slot *, void *stream, uint64_t *address);
    ovs_status (*release)(ovs_slot *);
    void (*tally)(ovs_space *); /* optional: brings the counters up to date */
};

/* Each back end's space begins with this. */
struct ovs_space {
    const struct backend *backend;
    pthread_mutex_t lock; /* the core's only lock */
    pid_t owner;
    uint64_t limit[2]; /* by tier */
    uint64_t drain_timeout_ms;
    uint64_t stray_limit;
    uint64_t keeps_windows;
    uint64_t margin;
    bool has_queued_copies; /* perhaps: they read frames that their pages have given up */
    void (*watcher)(uint64_t fast_bytes);
    ovs_counters counters;
    ovs_buffer *buffers;
    struct pooled *pool;
    size_t slots; /* unreleased */
};

#define UNDO_ATTEMPTS 3

#define TRY(call)                    \
    do {                             \
        ovs_status tried_ = (call);  \
        if (tried_) return tried_;   \
    } while (0)

#define TRACE(space, ...)                                                      \
    do {                                                                       \
        if (ovs_is_tracing()) ovs_trace(space, (ovs_event){__VA_ARGS__}, NULL); \
    } while (0)

static inline uint64_t min_u64(uint64_t a, uint64_t b) { return a < b ? a : b; }

static inline size_t digest_size(const struct page *page) {
    return page->frame.size / OVS_HASH_SPAN * 4 * sizeof(uint64_t);
}

/* support.c */
ovs_status fail(ovs_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));
ovs_status out_of_heap(void);

/* space.c */
/* `device` is -1 for the CPU. */
void space_init(ovs_space *space, const struct backend *backend, int device, uint64_t budget,
                uint64_t slow);
ovs_status space_enter(ovs_space *space);
ovs_status space_leave(ovs_space *space, ovs_status status);

/* frames.c */
ovs_status charge(ovs_space *space, ovs_tier tier, size_t size);
void refund(ovs_space *space, ovs_tier tier, size_t size);
ovs_status frame_take(ovs_space *space, size_t size, ovs_tier tier, struct frame *out);
void frame_destroy(ovs_space *space, const struct frame *frame);
void frame_recycle(ovs_space *space, const struct frame *frame);
void pool_clear(ovs_space *space);

/* buffer.c */
void buffer_destroy(ovs_buffer *buffer);

/* move.c */
ovs_status page_remap(struct page *page);
void await_queued_copies(ovs_space *space);

/* twins.c */
ovs_tier page_state(const struct page *page);
struct frame page_take_twin(struct page *page);
/* Whether the page still holds what its twin does. The GPU must be drained. */
bool page_matches_twin(struct page *page);
/* For a frame that the page no longer has. */
void page_give_up(struct page *page, const struct frame *frame);

/* ring.c */
void ring_close(ovs_space *space);

#endif
