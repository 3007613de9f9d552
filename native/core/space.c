/* This file has what all spaces share: their lock, their settings, their counters and closing. */
#include <stdatomic.h>
#include <unistd.h>

#include "core.h"

#define DEFAULT_DRAIN_TIMEOUT_MS 60000

/* The process id is cached, because getpid is a system call and too slow for every prefetch. */
static pid_t process;
static void note_process(void) { process = getpid(); }

__attribute__((constructor)) static void register_fork_handlers(void) {
    note_process();
    pthread_atfork(NULL, NULL, note_process);
}

void space_init(ovs_space *space, const struct backend *backend, int device, uint64_t budget,
                uint64_t slow) {
    *space = (ovs_space){
        .backend = backend,
        .owner = process,
        .limit = {[OVS_FAST] = budget, [OVS_SLOW] = slow},
        .drain_timeout_ms = DEFAULT_DRAIN_TIMEOUT_MS,
        .stray_limit = UINT64_MAX,
    };
    pthread_mutex_init(&space->lock, NULL);
    TRACE(space, OVS_OPENED, .size = (uint64_t)(device + 1));
    TRACE(space, OVS_BUDGET, .size = budget);
}

/* A forked child shares the parent's pages but has none of its threads, and perhaps a held lock. */
static bool lock(ovs_space *space) {
    if (space->owner != process) return false;
    pthread_mutex_lock(&space->lock);
    return true;
}

ovs_status space_enter(ovs_space *space) {
    if (!lock(space)) return fail(OVS_INVALID, "this memory belongs to the parent process");
    ovs_status status = space->backend->enter(space);
    if (status) pthread_mutex_unlock(&space->lock);
    return status;
}

ovs_status space_leave(ovs_space *space, ovs_status status) {
    space->backend->leave(space);
    pthread_mutex_unlock(&space->lock);
    return status;
}

ovs_status ovs_drain(ovs_space *space) {
    TRY(space_enter(space));
    return space_leave(space, space->backend->drain(space));
}

ovs_status ovs_close(ovs_space **handle) {
    ovs_space *space = *handle;
    if (!space) return OVS_OK;
    TRY(space_enter(space));
    ovs_status status = space->backend->drain(space);
    if (status) return space_leave(space, status);
    ring_close(space);
    while (space->buffers) buffer_destroy(space->buffers);
    pool_clear(space);
    space_leave(space, OVS_OK);
    space->backend->close(space);
    *handle = NULL;
    return OVS_OK;
}

void ovs_read_counters(ovs_space *space, ovs_counters *out) {
    bool locked = lock(space);
    const struct backend *backend = space->backend;
    if (locked && space->counters.ring_bytes && backend->ring->tally && !backend->enter(space)) {
        backend->ring->tally(space);
        backend->leave(space);
    }
    *out = space->counters;
    if (locked) pthread_mutex_unlock(&space->lock);
}

void ovs_peek_counters(ovs_space *space, ovs_counters *out) {
    bool locked = lock(space);
    *out = space->counters;
    if (locked) pthread_mutex_unlock(&space->lock);
}

static void set(ovs_space *space, uint64_t *setting, uint64_t value) {
    if (!lock(space)) return;
    *setting = value;
    pthread_mutex_unlock(&space->lock);
}

void ovs_set_drain_timeout(ovs_space *space, uint64_t milliseconds) {
    set(space, &space->drain_timeout_ms, milliseconds);
}

void ovs_set_stray_limit(ovs_space *space, uint64_t bytes) {
    set(space, &space->stray_limit, bytes);
}

void ovs_keep_copy_windows(ovs_space *space) { set(space, &space->keeps_windows, true); }

void ovs_set_margin(ovs_space *space, uint64_t bytes) { set(space, &space->margin, bytes); }

void ovs_watch_moves(ovs_space *space, void (*watcher)(uint64_t)) { space->watcher = watcher; }

void ovs_set_budget(ovs_space *space, uint64_t bytes) {
    TRACE(space, OVS_BUDGET, .size = bytes);
    set(space, &space->limit[OVS_FAST], bytes);
}

void ovs_set_host_limit(ovs_space *space, uint64_t bytes) {
    set(space, &space->limit[OVS_SLOW], bytes);
}

int32_t ovs_page_tier(ovs_buffer *buffer, uint64_t page) {
    bool locked = lock(buffer->space);
    int32_t tier = page < buffer->page_count ? (int32_t)page_state(&buffer->pages[page]) : -1;
    if (locked) pthread_mutex_unlock(&buffer->space->lock);
    return tier;
}
