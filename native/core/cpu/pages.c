/* This file maps the spill file into buffers, populates pages, and evicts them from RAM. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend.h"

#ifndef MADV_PAGEOUT
#define MADV_PAGEOUT 21 /* Linux 5.4 */
#endif
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22 /* Linux 5.14 */
#endif

/* The kernel cuts a longer request down to the disk's read-ahead size, which is at least this. */
#define READ_AHEAD_PIECE ((size_t)128 << 10)

static ovs_status refused(const char *what, int error) {
    bool full = error == ENOSPC || error == EDQUOT || error == EFBIG || error == ENOMEM;
    return fail(full ? OVS_NO_SLOW : OVS_FAILED, "could not %s the spill file (%s)", what,
                strerror(error));
}

/* Reserve addresses that are aligned to a granule, so that huge pages can back them. */
static char *reserve_aligned(size_t size) {
    char *room = mmap(NULL, size + OVS_GRANULE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return NULL;
    size_t before = -(uintptr_t)room % OVS_GRANULE;
    if (before) munmap(room, before);
    munmap(room + before + size, OVS_GRANULE - before);
    return room + before;
}

/* Make a fault read one huge page and no more. That is nearly three times as fast as ordinary
 * read-ahead, and reads no neighbouring page. Older kernels read 4 KiB instead. */
static void ask_for_whole_faults(char *address, size_t size) {
    madvise(address, size, MADV_HUGEPAGE);
    madvise(address, size, MADV_RANDOM);
}

bool cpu_has_whole_faults(int fd) {
    size_t page = (size_t)getpagesize();
    unsigned char last = 0, beyond = 1;
    char *address = ftruncate(fd, 2 * OVS_GRANULE) ? NULL : reserve_aligned(2 * OVS_GRANULE);
    if (!address) return false;
    mmap(address, 2 * OVS_GRANULE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0);
    ask_for_whole_faults(address, 2 * OVS_GRANULE);
    bool probed = !madvise(address, page, MADV_POPULATE_READ) &&
                  !mincore(address + OVS_GRANULE - page, page, &last) &&
                  !mincore(address + OVS_GRANULE, page, &beyond);
    munmap(address, 2 * OVS_GRANULE);
    return !ftruncate(fd, 0) && probed && (last & 1) && !(beyond & 1);
}

size_t cpu_run_end(const ovs_buffer *buffer, size_t first, size_t end) {
    const struct granule *granules = granules_of(buffer);
    size_t stop = first + 1;
    while (stop < end && granules[stop].block == granules[stop - 1].block + 1 &&
           granules[stop].is_private == granules[first].is_private)
        stop++;
    return stop;
}

/* The mapping is made elsewhere and moved here, because a MAP_FIXED that fails may leave a hole. */
int cpu_map(const ovs_buffer *buffer, size_t first, size_t end, uint32_t block, bool is_private) {
    struct cpu_space *cpu = cpu_of(buffer->space);
    size_t size = (end - first) * OVS_GRANULE;
    int sharing = is_private ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED;
    char *made = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing, cpu->file.fd, offset_of(block));
    if (made == MAP_FAILED) return errno;
    if (cpu->whole_faults) ask_for_whole_faults(made, size);
    if (mremap(made, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, address_of(buffer, first)) ==
        MAP_FAILED) {
        munmap(made, size);
        return ENOMEM;
    }
    for (struct granule *each = granules_of(buffer) + first; first < end; first++, each++) {
        cpu->private_granules += (size_t)(is_private - each->is_private);
        each->is_private = is_private;
        each->block = block++;
    }
    return 0;
}

ovs_status cpu_reserve(ovs_buffer *buffer) {
    size_t granules = buffer->capacity / OVS_GRANULE;
    char *address = reserve_aligned(buffer->capacity);
    if (!address) return fail(OVS_NO_SLOW, "the process is out of addresses");
    buffer->address = (uint64_t)address;
    buffer->backend_data = calloc(1, sizeof(struct cpu_buffer) + granules * sizeof(struct granule));
    if (buffer->backend_data) return OVS_OK;
    munmap(address, buffer->capacity);
    return out_of_heap();
}

static void retire_from(const ovs_buffer *buffer, size_t first) {
    struct cpu_space *cpu = cpu_of(buffer->space);
    struct cpu_buffer *table = cpu_buffer_of(buffer);
    while (table->assigned > first) {
        const struct granule *last = &table->granules[--table->assigned];
        cpu->private_granules -= last->is_private;
        file_retire(&cpu->file, last->block);
    }
    file_reclaim(&cpu->file);
}

/* A buffer that grows takes a quarter more blocks than it has, so that it needs few mappings even
 * while others grow too. The extra blocks get no disk space until they are mapped. */
static int extend(const ovs_buffer *buffer, size_t end) {
    struct spill_file *file = &cpu_of(buffer->space)->file;
    struct cpu_buffer *table = cpu_buffer_of(buffer);
    int error = 0;
    if (end > table->assigned) {
        size_t ahead = min_u64(end + table->mapped / 4, buffer->capacity / OVS_GRANULE);
        uint32_t block;
        file_reclaim(file);
        if ((error = file_take_blocks(file, ahead - table->assigned, &block))) return error;
        while (table->assigned < ahead) table->granules[table->assigned++].block = block++;
    }
    while (!error && table->mapped < end) {
        size_t first = table->mapped, stop = cpu_run_end(buffer, first, end);
        error = file_allocate_disk(file, table->granules[first].block, stop - first);
        if (!error) error = cpu_map(buffer, first, stop, table->granules[first].block, false);
        if (!error) table->mapped = stop;
    }
    return error;
}

ovs_status cpu_extend(ovs_buffer *buffer, size_t size) {
    int error = extend(buffer, size / OVS_GRANULE);
    if (!error) return OVS_OK;
    retire_from(buffer, cpu_buffer_of(buffer)->mapped);
    return refused("grow", error);
}

void cpu_unreserve(ovs_buffer *buffer) {
    munmap((void *)buffer->address, buffer->capacity);
    retire_from(buffer, 0);
    free(buffer->backend_data);
}

ovs_status cpu_populate(const ovs_buffer *buffer, size_t granule) {
    struct cpu_space *cpu = cpu_of(buffer->space);
    char *address = address_of(buffer, granule);
    off_t offset = offset_of(granules_of(buffer)[granule].block);
    for (size_t at = 0; !cpu->whole_faults && at < OVS_GRANULE; at += READ_AHEAD_PIECE)
        posix_fadvise(cpu->file.fd, offset + (off_t)at, READ_AHEAD_PIECE, POSIX_FADV_WILLNEED);
    /* A kernel without this advice maps the pages, now in its cache, when they are used. */
    if (!madvise(address, OVS_GRANULE, MADV_POPULATE_READ) || errno == EINVAL) return OVS_OK;
    return refused("read", errno);
}

static ovs_status drop_run(const ovs_buffer *buffer, size_t first, size_t end, bool wait) {
    const struct granule *granule = &granules_of(buffer)[first];
    char *address = address_of(buffer, first);
    size_t size = (end - first) * OVS_GRANULE;
    int fd = cpu_of(buffer->space)->file.fd;
    if (granule->is_private) { /* MADV_DONTNEED would discard what was written. */
        unsigned how = SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
        if (wait) sync_file_range(fd, offset_of(granule->block), (off_t)size, how);
        madvise(address, size, MADV_PAGEOUT);
    } else {
        if (madvise(address, size, MADV_DONTNEED)) return refused("unmap", errno);
        if (wait && msync(address, size, MS_SYNC)) return refused("write", errno);
    }
    posix_fadvise(fd, offset_of(granule->block), (off_t)size, POSIX_FADV_DONTNEED);
    return OVS_OK;
}

ovs_status cpu_drop(const ovs_buffer *buffer, size_t first, size_t end, bool wait) {
    for (size_t stop; first < end; first = stop + 1) {
        stop = first;
        while (stop < end && !is_wanted(buffer, stop)) stop++;
        for (size_t next; first < stop; first = next)
            TRY(drop_run(buffer, first, next = cpu_run_end(buffer, first, stop), wait));
    }
    return OVS_OK;
}
