/* What the interposer shares with the Python package: `memory/interposer.py` mirrors it. */
#ifndef OVS_RUN_H
#define OVS_RUN_H

#include "../core/overspill.h"

/* --- The ledger: shared memory, so that the launcher can read it however the process ends. --- */

/* What could not be paged, gated or counted. */
enum remark {
    REMARK_MANAGED,
    REMARK_COMMUNICATION,
    REMARK_ARRAY,
    REMARK_GRAPH_MEMORY,
    REMARK_SPECIAL_MEMORY,
    REMARK_SHARING_REFUSED,
    REMARK_HOST_FULL,
    REMARK_CANNOT_PAGE,
    REMARK_UNGATED_CALL,
    REMARK_MOVE_FAILED,
    REMARK_UNKNOWN_WRITE,
    REMARK_KINDS,
};

struct account {
    uint64_t card_bytes; /* 0 until the process uses this GPU */
    uint64_t budget_bytes;
    uint64_t allocated_bytes, peak_allocated_bytes; /* all that the program holds, in whole pages */
    uint64_t peak_fast_bytes;
    uint64_t spilled_bytes, peak_spilled_bytes;
    uint64_t unpaged_bytes, peak_unpaged_bytes;
    uint64_t claimed_bytes; /* by the planner in the process */
    uint64_t promoted_bytes, demoted_bytes, staged_bytes;
    uint64_t moved_pages, dropped_moves;
};

struct ledger {
    struct {
        uint64_t count, bytes;
    } remarks[REMARK_KINDS];
    struct account accounts[OVS_MOST_DEVICES];
};

/* --- The conversation: one byte with the ledger's descriptor, then surveys, each answered. --- */

struct survey { /* followed by its pages, by rising address */
    uint32_t device, page_count;
    uint64_t room_bytes;
    uint64_t dropped_moves;
};

struct page_report {
    uint64_t address;
    uint32_t size;
    uint32_t hits;      /* launch arguments that pointed into it, since the last survey */
    uint32_t tail_hits; /* of those, the ones that equal the highest such pointer */
    uint8_t tier;
    uint8_t is_first;   /* nothing before it runs on into it */
    uint8_t was_hit;    /* ever */
    uint8_t unused;
};

struct orders { /* followed by its moves */
    uint32_t move_count, drain_ms;
    uint32_t pause_us; /* before the next survey */
    uint32_t eager;    /* survey even if there is no news */
};

struct move {
    uint64_t address;
    uint64_t tier;
};

/* --- The lease: packets between a tenant's process and its agent. `policy/lease.py` has the
 * meaning of each field. --- */

struct usage {
    uint64_t serial, asks, active, filling;
    uint64_t holding, resident, demand, working, fixed, repayable, spilled, pinned;
    uint64_t spillable, traffic, stall_ns, moving_ns;
};

struct terms {
    uint64_t serial, answered;
    uint64_t budget, promised, guaranteed, host_limit;
    uint64_t held, contested, pinned_by_others, pledged;
};

/* --- For a planner in the process. The launcher leaves the pages that it claims alone. --- */

OVS_API bool ovs_run_spills(void);
OVS_API void ovs_run_wait_for_spill(void);
/* NULL if the process has no pages on that GPU. */
OVS_API const struct account *ovs_run_account(int device);
/* The fast memory that the process has or could take. */
OVS_API uint64_t ovs_run_capacity(int device);
/* Describes the page at an address. `size` stays 0 if there is none. */
OVS_API void ovs_run_page(uint64_t address, struct page_report *out);
OVS_API void ovs_run_claim(uint64_t address, bool claimed);
/* Leaves the ring with `ring_bytes`, and demotes unclaimed pages if there is no other room. */
OVS_API ovs_status ovs_run_rearrange(int device, const struct move *moves, size_t count,
                                     uint64_t ring_bytes, uint64_t *arena);
/* For the core's counters, and for acquiring and releasing slots. */
OVS_API ovs_space *ovs_run_space(int device);
/* Waiting for `every_stream` would spoil a capture, so during one that gives OVS_BUSY. */
OVS_API ovs_status ovs_run_ring_begin(int device, void *stream, bool every_stream);
OVS_API ovs_status ovs_run_ring_fetch(int device, uint64_t base, uint64_t offset, uint64_t size,
                                      ovs_slot **out);

/* --- When weights were last written, by a clock that counts the calls that may have. --- */

OVS_API void ovs_run_watch(uint64_t address, uint64_t size);
OVS_API void ovs_run_unwatch(uint64_t address);
OVS_API uint64_t ovs_run_write_clock(void);
/* UINT64_MAX unless exactly that range is watched. */
OVS_API uint64_t ovs_run_last_write(uint64_t address, uint64_t size);
/* The time of the last call that could have written anywhere. */
OVS_API uint64_t ovs_run_last_unknown_write(void);

#endif
