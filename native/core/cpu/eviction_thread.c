/* This thread evicts stray pages, so that the CPU back end keeps to its budget whoever touches a
 * spilled page.
 *
 * The kernel reports no page faults, so the thread watches how many file bytes the process has in
 * RAM. When more have appeared than the spaces asked for, it drops every spilled page. After a fork
 * it watches anonymous memory too, since that is what a written page then becomes.
 */
#include <fcntl.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "backend.h"

#define BUSY_PERIOD_NS 1000000u
#define IDLE_PERIOD_NS 8000000u
#define RECLAIM_PERIOD_NS 100000000u
/* Unless memory grows, the search for written pages pauses this many times as long as it took. */
#define SEARCH_PAUSE_FACTOR 50

atomic_int_fast64_t cpu_wanted_bytes;

struct usage {
    int64_t unexplained; /* No space asked for these file bytes: libraries, mappings and strays. */
    int64_t anonymous;
};

static struct usage read_usage(int statm) {
    char text[128];
    long long pages = 0, file_pages = 0;
    ssize_t length = pread(statm, text, sizeof text - 1, 0);
    text[length > 0 ? length : 0] = '\0';
    if (sscanf(text, "%*s %lld %lld", &pages, &file_pages) != 2) return (struct usage){0};
    return (struct usage){file_pages * getpagesize() - cpu_wanted_bytes,
                          (pages - file_pages) * getpagesize()};
}

/* This is the result of the last search for written private pages. */
struct search {
    int64_t anonymous; /* The process had this many anonymous bytes. */
    int64_t left;      /* This many bytes were found, and were within the limit. */
    uint64_t next_ns;
};

static struct search search_for_writes(struct cpu_space *cpu, int statm) {
    size_t private_granules = cpu->private_granules;
    int64_t anonymous = read_usage(statm).anonymous;
    uint64_t start = now_ns(), left = cpu_write_back(cpu, false), end = now_ns();
    /* The paused threads are writing again by now, so a new baseline would hide those writes. */
    if (cpu->private_granules < private_granules) return (struct search){0};
    return (struct search){anonymous, (int64_t)left, end + SEARCH_PAUSE_FACTOR * (end - start)};
}

static bool is_due(const struct search *last, struct usage now, uint64_t limit) {
    int64_t growth = now.anonymous - last->anonymous;
    if (growth > 0 && (uint64_t)(growth + last->left) > limit) return true;
    return growth && now_ns() > last->next_ns;
}

/* A failure here is a write error, which the next move or trim meets again and reports. */
static void evict_strays(ovs_space *space, bool wait) {
    for (ovs_buffer *buffer = space->buffers; buffer; buffer = buffer->next)
        cpu_drop(buffer, 0, buffer->size / OVS_GRANULE, wait);
}

static void sleep_for(struct cpu_space *cpu, uint64_t period_ns) {
    uint64_t until = now_ns() + period_ns;
    struct timespec time = {(time_t)(until / 1000000000u), (long)(until % 1000000000u)};
    pthread_cond_timedwait(&cpu->wake_evictor, &cpu->base.lock, &time);
}

void *cpu_evict_strays(void *argument) {
    struct cpu_space *cpu = argument;
    ovs_space *space = &cpu->base;
    int statm = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (statm < 0) return NULL;
    struct usage last = read_usage(statm);
    struct search search = {0};
    int64_t baseline = last.unexplained;
    uint64_t period = IDLE_PERIOD_NS, reclaim_ns = 0;
    bool writing = false; /* The last eviction may have left modified pages in the page cache. */

    pthread_mutex_lock(&space->lock);
    for (; !cpu->closing; sleep_for(cpu, period)) {
        struct usage now = read_usage(statm);
        size_t private_granules = cpu->private_granules;
        bool grows = now.unexplained > last.unexplained ||
                     (private_granules && now.anonymous > last.anonymous);
        period = grows ? BUSY_PERIOD_NS : min_u64(period + period / 4, IDLE_PERIOD_NS);
        if (now.unexplained < baseline) baseline = now.unexplained;
        bool has_strays = (uint64_t)(now.unexplained - baseline) > space->stray_limit;
        if (has_strays) evict_strays(space, false);
        /* Pages that came in during the last eviction are in the baseline, so look once more. */
        bool settles = writing && period == IDLE_PERIOD_NS;
        if (private_granules && (has_strays || settles || is_due(&search, now, space->stray_limit)))
            search = search_for_writes(cpu, statm);
        bool wrote_back = cpu->private_granules < private_granules;
        if (wrote_back) evict_strays(space, false);
        if (has_strays || wrote_back) {
            now = read_usage(statm);
            baseline = now.unexplained;
            writing = true;
        } else if (settles) {
            evict_strays(space, true);
            writing = false;
        }
        if (now_ns() > reclaim_ns) { /* Children may have ended. */
            file_reclaim(&cpu->file);
            reclaim_ns = now_ns() + RECLAIM_PERIOD_NS;
        }
        last = now;
    }
    pthread_mutex_unlock(&space->lock);
    close(statm);
    return NULL;
}
