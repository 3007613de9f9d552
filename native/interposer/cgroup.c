/* This file keeps a pod's pinned pages within its memory limit, whether or not the kernel charges
 * them. A pod has no launcher to name its cgroup's files, so they are found here. */
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "interposer.h"

#define NO_LIMIT (UINT64_MAX >> 2) /* For no limit, cgroup v1 writes about twice this. */
#define RESERVE_DIVISOR 16
#define MIN_RESERVE (128 * MIB)

static const struct version {
    const char *mount, *limit, *usage;
    /* These are memory.stat labels. */
    const char *anonymous, *shared, *active_cache, *inactive_cache;
} VERSION_1 = {"sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
               "total_rss ", "total_shmem ", "total_active_file ", "total_inactive_file "},
  VERSION_2 = {"sys/fs/cgroup", "memory.max", "memory.current",
               "anon ", "shmem ", "active_file ", "inactive_file "};

struct cgroup {
    const struct version *version;
    char folder[PATH_MAX];
};

static uint64_t read_cgroup_number(const struct cgroup *cgroup, const char *file,
                                   const char *label) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", cgroup->folder, file);
    return read_number(path, label, 0);
}

static uint64_t limit_of(const struct cgroup *cgroup) {
    uint64_t limit = cgroup->version ? read_cgroup_number(cgroup, cgroup->version->limit, "") : 0;
    return limit ? min_u64(limit, NO_LIMIT) : NO_LIMIT; /* The word "max" reads as 0. */
}

/* Check the cgroup and all its ancestors. A container may mount its own cgroup as the root. */
static void prefer_tighter(struct cgroup *tightest, const struct version *version, char *name) {
    for (char *end = name + strlen(name); end; end = strrchr(name, '/')) {
        struct cgroup cgroup = {version, ""};
        *end = '\0';
        snprintf(cgroup.folder, sizeof cgroup.folder, "%s%s%s", settings.pod_root, version->mount,
                 name);
        if (limit_of(&cgroup) < limit_of(tightest)) *tightest = cgroup;
    }
}

static void find_tightest(struct cgroup *tightest) {
    char line[PATH_MAX / 2], *name;
    snprintf(line, sizeof line, "%sproc/self/cgroup", settings.pod_root);
    FILE *file = fopen(line, "re");
    if (!file) return;
    while (fgets(line, sizeof line, file)) { /* A line is number:controllers:name. */
        line[strcspn(line, "\n")] = '\0';
        if (!(name = strchr(line, '/'))) continue;
        const char *memory = strstr(line, "memory");
        if (!strncmp(line, "0::", 3)) prefer_tighter(tightest, &VERSION_2, name);
        else if (memory && memory < name) prefer_tighter(tightest, &VERSION_1, name);
    }
    fclose(file);
}

uint64_t cgroup_available(uint64_t pinned) {
    static struct cgroup cgroup;
    static bool is_sought;
    if (settings.pod_root && !is_sought) find_tightest(&cgroup);
    is_sought = true;
    uint64_t limit = limit_of(&cgroup); /* A running pod can be resized. */
    if (limit == NO_LIMIT) return UINT64_MAX;

    const struct version *version = cgroup.version;
    uint64_t cache = read_cgroup_number(&cgroup, "memory.stat", version->active_cache) +
                     read_cgroup_number(&cgroup, "memory.stat", version->inactive_cache);
    uint64_t if_charged = sub_or_zero(read_cgroup_number(&cgroup, version->usage, ""), cache);
    uint64_t if_not = read_cgroup_number(&cgroup, "memory.stat", version->anonymous) +
                      read_cgroup_number(&cgroup, "memory.stat", version->shared) + pinned;
    uint64_t reserve = MIN_RESERVE + sub_or_zero(limit / RESERVE_DIVISOR, MIN_RESERVE);
    uint64_t usable = sub_or_zero(limit, min_u64(reserve, settings.ram_reserve));
    return min_u64(sub_or_zero(usable, if_charged), sub_or_zero(usable, if_not));
}
