/* Keeping a pod's pinned pages within its memory limit, whether or not the kernel charges them.
 *
 * A pod has no launcher to name its control group's files, so they are found here.
 */
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "interposer.h"

#define NO_LIMIT (UINT64_MAX >> 2) /* version 1 writes about twice this for none */
#define LIMIT_PER_RESERVE 16
#define LEAST_RESERVE (128 * MIB)

static const struct version {
    const char *mount, *limit, *usage;
    const char *anonymous, *shared, *active_cache, *inactive_cache; /* in memory.stat */
} VERSION_1 = {"sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
               "total_rss ", "total_shmem ", "total_active_file ", "total_inactive_file "},
  VERSION_2 = {"sys/fs/cgroup", "memory.max", "memory.current",
               "anon ", "shmem ", "active_file ", "inactive_file "};

struct group {
    const struct version *version;
    char folder[PATH_MAX];
};

static uint64_t figure_of(const struct group *group, const char *file, const char *label) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", group->folder, file);
    return figure(path, label, 0);
}

static uint64_t limit_of(const struct group *group) {
    uint64_t limit = group->version ? figure_of(group, group->version->limit, "") : 0;
    return limit ? least(limit, NO_LIMIT) : NO_LIMIT; /* "max" reads as 0 */
}

/* Looks at the group and all above it. A container may mount its own group as the top one. */
static void prefer_tighter(struct group *tightest, const struct version *version, char *name) {
    for (char *end = name + strlen(name); end; end = strrchr(name, '/')) {
        struct group group = {version, ""};
        *end = '\0';
        snprintf(group.folder, sizeof group.folder, "%s%s%s", settings.pod_root, version->mount,
                 name);
        if (limit_of(&group) < limit_of(tightest)) *tightest = group;
    }
}

static void find_tightest(struct group *tightest) {
    char line[PATH_MAX / 2], *name;
    snprintf(line, sizeof line, "%sproc/self/cgroup", settings.pod_root);
    FILE *file = fopen(line, "re");
    if (!file) return;
    while (fgets(line, sizeof line, file)) { /* number:controllers:name */
        line[strcspn(line, "\n")] = '\0';
        if (!(name = strchr(line, '/'))) continue;
        const char *memory = strstr(line, "memory");
        if (!strncmp(line, "0::", 3)) prefer_tighter(tightest, &VERSION_2, name);
        else if (memory && memory < name) prefer_tighter(tightest, &VERSION_1, name);
    }
    fclose(file);
}

uint64_t group_room(uint64_t pinned) {
    static struct group group;
    static bool is_sought;
    if (settings.pod_root && !is_sought) find_tightest(&group);
    is_sought = true;
    uint64_t limit = limit_of(&group); /* a running pod can be resized */
    if (limit == NO_LIMIT) return UINT64_MAX;

    const struct version *version = group.version;
    uint64_t cache = figure_of(&group, "memory.stat", version->active_cache) +
                     figure_of(&group, "memory.stat", version->inactive_cache);
    uint64_t if_charged = excess(figure_of(&group, version->usage, ""), cache);
    uint64_t if_not = figure_of(&group, "memory.stat", version->anonymous) +
                      figure_of(&group, "memory.stat", version->shared) + pinned;
    uint64_t reserve = LEAST_RESERVE + excess(limit / LIMIT_PER_RESERVE, LEAST_RESERVE);
    uint64_t usable = excess(limit, least(reserve, settings.ram_reserve));
    return least(excess(usable, if_charged), excess(usable, if_not));
}
