/* This file tracks which blocks of the spill file are free, and which a forked child may map. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend.h"

#define FIRST_CAPACITY 1024

struct block {
    enum { FREE, TAKEN, RETIRED } state;
    bool has_old_bytes; /* The file system could not punch a hole here. */
    /* These are the fork counts at those moments. The children forked between them map the
     * block. */
    uint64_t taken, retired;
};

static int grow_table(struct spill_file *file) {
    size_t capacity = file->capacity ? 2 * file->capacity : FIRST_CAPACITY;
    size_t size = capacity * sizeof(struct block);
    void *blocks = file->blocks ? mremap(file->blocks, size / 2, size, MREMAP_MAYMOVE)
                                : mmap(NULL, size, PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (blocks == MAP_FAILED) return errno;
    file->blocks = blocks;
    file->capacity = capacity;
    return 0;
}

int file_take_blocks(struct spill_file *file, size_t count, uint32_t *first) {
    size_t start = 0;
    for (size_t at = 0; at < start + count; at++) {
        if (at == file->capacity && grow_table(file)) return ENOMEM;
        if (file->blocks[at].state != FREE) start = at + 1;
    }
    for (size_t at = start; at < start + count; at++) {
        file->blocks[at].state = TAKEN;
        file->blocks[at].taken = file->forks;
    }
    *first = (uint32_t)start;
    return 0;
}

static int write_zeros(int fd, size_t block) {
    static char zeros[64 << 10];
    for (off_t at = offset_of(block), written; at < offset_of(block + 1); at += written) {
        size_t size = min_u64(sizeof zeros, (uint64_t)(offset_of(block + 1) - at));
        if ((written = pwrite(fd, zeros, size, at)) < 0) return errno;
    }
    return 0;
}

/* The disk space is allocated now, because a page fault that meets a full disk raises SIGBUS. */
int file_allocate_disk(struct spill_file *file, uint32_t first, size_t count) {
    int error;
    do error = posix_fallocate(file->fd, offset_of(first), offset_of(count));
    while (error == EINTR);
    for (size_t at = first; !error && at < first + count; at++)
        if (file->blocks[at].has_old_bytes) error = write_zeros(file->fd, at);
    return error;
}

void file_retire(struct spill_file *file, uint32_t block) {
    file->blocks[block].state = RETIRED;
    file->blocks[block].retired = file->forks;
    file->retired++;
}

/* Return whether a child may be alive from one of the forks after `after`, up to `last`. */
static bool has_child(const struct spill_file *file, uint64_t after, uint64_t last) {
    if (after == last) return false;
    struct flock lock = {
        .l_type = F_WRLCK, .l_start = (off_t)after + 1, .l_len = (off_t)(last - after)};
    return after < file->untracked_fork || fcntl(file->fork_locks, F_OFD_GETLK, &lock) ||
           lock.l_type != F_UNLCK;
}

bool file_has_children(const struct spill_file *file) { return has_child(file, 0, file->forks); }

static bool are_alike(struct block a, struct block b) {
    return a.state == b.state && a.taken == b.taken && a.retired == b.retired;
}

void file_reclaim(struct spill_file *file) {
    struct block *blocks = file->blocks, kept = {.state = FREE};
    for (size_t first = 0, end; file->retired && first < file->capacity; first = end) {
        struct block like = blocks[first];
        end = first + 1;
        if (like.state != RETIRED || are_alike(like, kept)) continue;
        if (has_child(file, like.taken, like.retired)) {
            kept = like;
            continue;
        }
        while (end < file->capacity && are_alike(blocks[end], like)) end++;
        bool has_old_bytes = fallocate(file->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                                       offset_of(first), offset_of(end - first));
        for (size_t at = first; at < end; at++)
            blocks[at] = (struct block){.state = FREE, .has_old_bytes = has_old_bytes};
        file->retired -= end - first;
    }
}

/* The lock belongs to an open file that only a mapping keeps open. It therefore lasts exactly as
 * long as the child's other mappings: into grandchildren, whatever descriptors they close, until
 * the last of them exits or starts another program. */
void *file_note_fork(struct spill_file *file) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file->fork_locks);
    struct flock lock = {.l_type = F_RDLCK, .l_start = (off_t)++file->forks, .l_len = 1};
    void *token = MAP_FAILED;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        if (!fcntl(fd, F_OFD_SETLK, &lock)) token = mmap(NULL, 1, PROT_NONE, MAP_SHARED, fd, 0);
        close(fd);
    }
    if (token != MAP_FAILED) return token;
    file->untracked_fork = file->forks;
    return NULL;
}

void file_close(struct spill_file *file) {
    if (file->fd >= 0) close(file->fd);
    if (file->fork_locks >= 0) close(file->fork_locks);
    if (file->blocks) munmap(file->blocks, file->capacity * sizeof(struct block));
}
