/* The CPU back end's pages: mapping the file, populating and dropping. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cpu_backend.h"

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22 /* Linux 5.14 */
#endif

/* The kernel cuts a longer request to the disk's read-ahead size, which is at least this. */
#define READ_AHEAD_PIECE ((size_t)128 << 10)

static ovs_status refused(const char *what, int error) {
    bool full = error == ENOSPC || error == EDQUOT || error == EFBIG;
    return fail(full ? OVS_NO_SLOW : OVS_FAILED, "could not %s the spill file (%s)", what,
                strerror(error));
}

/* Maps the file at an address aligned to a granule, so that huge pages can back it. */
static char *map_aligned(int fd, off_t offset, size_t size) {
    char *room = mmap(NULL, size + OVS_GRANULE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return NULL;
    size_t before = -(uintptr_t)room % OVS_GRANULE;
    char *address = room + before;
    if (mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, offset) ==
        MAP_FAILED) {
        munmap(room, size + OVS_GRANULE);
        return NULL;
    }
    if (before) munmap(room, before);
    munmap(address + size, OVS_GRANULE - before);
    return address;
}

/* Together these make a fault read one huge page and no more: nearly three times the speed of
 * ordinary read-ahead, and no neighbour is dragged in. Older kernels read 4 KiB instead. */
static void ask_for_whole_faults(char *address, size_t size) {
    madvise(address, size, MADV_HUGEPAGE);
    madvise(address, size, MADV_RANDOM);
}

bool cpu_has_whole_faults(int fd) {
    size_t page = (size_t)getpagesize();
    unsigned char last = 0, beyond = 1;
    char *address = ftruncate(fd, 2 * OVS_GRANULE) ? NULL : map_aligned(fd, 0, 2 * OVS_GRANULE);
    if (!address) return false;
    ask_for_whole_faults(address, 2 * OVS_GRANULE);
    bool probed = !madvise(address, page, MADV_POPULATE_READ) &&
                  !mincore(address + OVS_GRANULE - page, page, &last) &&
                  !mincore(address + OVS_GRANULE, page, &beyond);
    munmap(address, 2 * OVS_GRANULE);
    return !ftruncate(fd, 0) && probed && (last & 1) && !(beyond & 1);
}

static off_t file_offset(const ovs_buffer *buffer, size_t granule) {
    return ((struct cpu_buffer *)buffer->detail)->file_offset + (off_t)(granule * OVS_GRANULE);
}

static char *address_of(const ovs_buffer *buffer, size_t granule) {
    return (char *)buffer->address + granule * OVS_GRANULE;
}

static void give_back_disk(int fd, off_t offset, size_t size) {
    /* Where holes are not supported, the room comes back when the space closes. */
    (void)!fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, (off_t)size);
}

ovs_status cpu_reserve(ovs_buffer *buffer) {
    struct cpu_space *cpu = cpu_of(buffer->space);
    size_t granules = buffer->capacity / OVS_GRANULE;
    struct cpu_buffer *detail = calloc(1, sizeof *detail + granules * sizeof *detail->holds);
    if (!detail) return out_of_heap();
    detail->forks = fork_count();
    char *address = map_aligned(cpu->fd, cpu->file_size, buffer->capacity);
    if (!address) {
        ovs_status status = errno == ENOMEM ? fail(OVS_NO_SLOW, "the process is out of addresses")
                                            : refused("map", errno);
        free(detail);
        return status;
    }
    if (cpu->whole_faults) ask_for_whole_faults(address, buffer->capacity);
    detail->file_offset = cpu->file_size;
    cpu->file_size += (off_t)buffer->capacity;
    buffer->address = (uint64_t)address;
    buffer->detail = detail;
    return OVS_OK;
}

/* Claims the blocks now: a full disk met by a page fault is a SIGBUS. */
ovs_status cpu_extend(ovs_buffer *buffer, size_t size) {
    int fd = cpu_of(buffer->space)->fd;
    off_t end = file_offset(buffer, buffer->size / OVS_GRANULE);
    int error = posix_fallocate(fd, end, (off_t)(size - buffer->size));
    if (error) give_back_disk(fd, end, size - buffer->size);
    return error ? refused("grow", error) : OVS_OK;
}

void cpu_unreserve(ovs_buffer *buffer) {
    munmap((void *)buffer->address, buffer->capacity);
    /* A forked child may still read these bytes. Then the room comes back with the whole file. */
    if (((struct cpu_buffer *)buffer->detail)->forks == fork_count())
        give_back_disk(cpu_of(buffer->space)->fd, file_offset(buffer, 0), buffer->capacity);
    free(buffer->detail);
}

ovs_status cpu_populate(const ovs_buffer *buffer, size_t granule) {
    struct cpu_space *cpu = cpu_of(buffer->space);
    char *address = address_of(buffer, granule);
    for (size_t at = 0; !cpu->whole_faults && at < OVS_GRANULE; at += READ_AHEAD_PIECE)
        posix_fadvise(cpu->fd, file_offset(buffer, granule) + (off_t)at, READ_AHEAD_PIECE,
                      POSIX_FADV_WILLNEED);
    /* A kernel without this advice maps the pages, now in its cache, when they are used. */
    if (!madvise(address, OVS_GRANULE, MADV_POPULATE_READ) || errno == EINVAL) return OVS_OK;
    return refused("read", errno);
}

static ovs_status drop_run(const ovs_buffer *buffer, size_t first, size_t end, bool wait) {
    char *address = address_of(buffer, first);
    size_t size = (end - first) * OVS_GRANULE;
    if (madvise(address, size, MADV_DONTNEED)) return refused("unmap", errno);
    if (wait && msync(address, size, MS_SYNC)) return refused("write", errno);
    posix_fadvise(cpu_of(buffer->space)->fd, file_offset(buffer, first), (off_t)size,
                  POSIX_FADV_DONTNEED);
    return OVS_OK;
}

ovs_status cpu_drop(const ovs_buffer *buffer, size_t first, size_t end, bool wait) {
    while (first < end) {
        size_t stop = first;
        while (stop < end && is_spilled(buffer, stop) && !holds_of(buffer)[stop]) stop++;
        if (stop > first) TRY(drop_run(buffer, first, stop, wait));
        first = stop + 1;
    }
    return OVS_OK;
}
