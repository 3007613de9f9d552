/* Keeps the CPU back end's promise about resident memory, whoever touches a spilled page.
 *
 * The kernel tells nobody of a page fault, so a thread watches how many file bytes the process has
 * in RAM. When more have appeared than the spaces asked for, it drops every spilled page.
 */
#include <fcntl.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "cpu_backend.h"

#define BUSY_PERIOD_NS 1000000u
#define IDLE_PERIOD_NS 8000000u

atomic_int_fast64_t cpu_wanted_bytes;

/* File bytes in RAM that no space asked for: libraries, other mappings, and strays. */
static int64_t unexplained_bytes(int statm) {
    char text[128];
    long long file_pages = 0;
    ssize_t length = pread(statm, text, sizeof text - 1, 0);
    text[length > 0 ? length : 0] = '\0';
    if (sscanf(text, "%*s %*s %lld", &file_pages) != 1) return 0;
    return file_pages * getpagesize() - cpu_wanted_bytes;
}

/* A failure here is a write error, which the next move or trim meets again and reports. */
static void drop_strays(ovs_space *space, bool wait) {
    for (ovs_buffer *buffer = space->buffers; buffer; buffer = buffer->next)
        cpu_drop(buffer, 0, buffer->size / OVS_GRANULE, wait);
}

static void rest(struct cpu_space *cpu, uint64_t period_ns) {
    uint64_t until = now_ns() + period_ns;
    struct timespec time = {(time_t)(until / 1000000000u), (long)(until % 1000000000u)};
    pthread_cond_timedwait(&cpu->wake_sweeper, &cpu->base.lock, &time);
}

void *cpu_sweep(void *argument) {
    struct cpu_space *cpu = argument;
    ovs_space *space = &cpu->base;
    int statm = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (statm < 0) return NULL;
    int64_t baseline = unexplained_bytes(statm), last = baseline;
    uint64_t period = IDLE_PERIOD_NS;
    bool writing = false; /* the last sweep may have left modified pages in the page cache */

    pthread_mutex_lock(&space->lock);
    for (; !cpu->closing; rest(cpu, period)) {
        int64_t current = unexplained_bytes(statm);
        period = current > last ? BUSY_PERIOD_NS : min_u64(period + period / 4, IDLE_PERIOD_NS);
        if (current < baseline) baseline = current;
        if ((uint64_t)(current - baseline) > space->stray_limit) {
            drop_strays(space, false);
            baseline = current = unexplained_bytes(statm);
            writing = true;
        } else if (writing && period == IDLE_PERIOD_NS) {
            drop_strays(space, true);
            writing = false;
        }
        last = current;
    }
    pthread_mutex_unlock(&space->lock);
    close(statm);
    return NULL;
}
