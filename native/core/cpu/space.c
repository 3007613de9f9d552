/* This file opens and closes a space of the CPU back end, which pages RAM over a file. */
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#include "backend.h"

bool ovs_folder_is_ram(const char *path) {
    struct statfs system;
    if (statfs(path, &system)) return false;
    uint32_t type = (uint32_t)system.f_type;
    return type == TMPFS_MAGIC || type == RAMFS_MAGIC || type == HUGETLBFS_MAGIC;
}

/* Start a thread with all signals blocked, since they belong to the program's own threads. */
ovs_status cpu_start_thread(pthread_t *thread, void *(*body)(void *), void *argument) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = pthread_create(thread, NULL, body, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (error) return fail(OVS_FAILED, "could not start a thread (%s)", strerror(error));
    pthread_setname_np(*thread, "overspill");
    return OVS_OK;
}

static ovs_status succeed(ovs_space *space) {
    (void)space;
    return OVS_OK;
}

static void leave(ovs_space *space) { (void)space; }

static ovs_status create(ovs_space *space, struct frame *frame) {
    (void)space;
    if (frame->tier == OVS_FAST) cpu_wanted_bytes += (int64_t)frame->size;
    return OVS_OK;
}

static void destroy(ovs_space *space, const struct frame *frame) {
    (void)space;
    if (frame->tier == OVS_FAST) cpu_wanted_bytes -= (int64_t)frame->size;
}

static ovs_status map(const struct page *page) {
    size_t first = (page->address - page->buffer->address) / OVS_GRANULE;
    size_t end = first + page->frame.size / OVS_GRANULE;
    if (page->frame.tier == OVS_SLOW) return cpu_drop(page->buffer, first, end, true);
    for (size_t granule = first; granule < end; granule++) TRY(cpu_populate(page->buffer, granule));
    return OVS_OK;
}

static ovs_status unmap(const struct page *page) {
    (void)page;
    return OVS_OK;
}

static ovs_status trim(ovs_buffer *buffer) {
    return cpu_drop(buffer, 0, buffer->size / OVS_GRANULE, true);
}

static void free_space(struct cpu_space *cpu) {
    file_close(&cpu->file);
    pthread_cond_destroy(&cpu->wake_evictor);
    pthread_mutex_destroy(&cpu->base.lock);
    free(cpu);
}

static void close_space(ovs_space *space) {
    struct cpu_space *cpu = cpu_of(space);
    cpu_unregister_space(cpu);
    pthread_mutex_lock(&space->lock);
    cpu->closing = true;
    pthread_cond_signal(&cpu->wake_evictor);
    pthread_mutex_unlock(&space->lock);
    pthread_join(cpu->evictor, NULL);
    free_space(cpu);
}

static const struct backend backend = {
    .enter = succeed,
    .leave = leave,
    .drain = succeed,
    .close = close_space,
    .reserve = cpu_reserve,
    .unreserve = cpu_unreserve,
    .extend = cpu_extend,
    .create = create,
    .destroy = destroy,
    .map = map,
    .unmap = unmap,
    .trim = trim,
    .ring = &cpu_ring_backend,
};

static ovs_status open_space(struct cpu_space *cpu, int fd) {
    cpu->file.fork_locks = memfd_create("overspill-forks", MFD_CLOEXEC);
    cpu->file.fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (cpu->file.fd < 0)
        return fail(OVS_FAILED, "could not open the spill file (%s)", strerror(errno));
    cpu->whole_faults = cpu_has_whole_faults(cpu->file.fd);
    TRY(cpu_start_thread(&cpu->evictor, cpu_evict_strays, cpu));
    cpu_register_space(cpu);
    return OVS_OK;
}

ovs_status ovs_open_cpu(int fd, uint64_t budget, ovs_space **out) {
    struct cpu_space *cpu = calloc(1, sizeof *cpu);
    if (!cpu) return out_of_heap();
    space_init(&cpu->base, &backend, -1, budget, UINT64_MAX);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&cpu->wake_evictor, &monotonic);
    pthread_condattr_destroy(&monotonic);

    ovs_status status = open_space(cpu, fd);
    if (status) free_space(cpu);
    else *out = &cpu->base;
    return status;
}
