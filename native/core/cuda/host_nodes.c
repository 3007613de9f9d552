/* This file chooses the NUMA nodes that host pages come from. */
#include <limits.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "backend.h"

#define NODES "sys/devices/system/node/"
#define LONG_BITS (CHAR_BIT * sizeof(long))
#define LINE_SIZE 8192
#define RESERVE_DIVISOR 16 /* This share of a node stays free while another node has room. */

static FILE *open_file(const char *format, int node) {
    const char *root = secure_getenv("_OVERSPILL_NUMA_ROOT");
    char name[64], path[PATH_MAX];
    snprintf(name, sizeof name, format, node);
    snprintf(path, sizeof path, "%s/%s", root ? root : "", name);
    return fopen(path, "re");
}

/* Return what follows the label on the first line that starts with it, or NULL. Close the file. */
static char *read_line(FILE *file, const char *label, char line[LINE_SIZE]) {
    if (!file) return NULL;
    bool is_found = false;
    while (!is_found && fgets(line, LINE_SIZE, file))
        is_found = !strncmp(line, label, strlen(label));
    fclose(file);
    return is_found ? line + strlen(label) : NULL;
}

/* Remove the nodes that a list such as "0-3,8" lacks, and return whether it could be read. */
static bool keep_listed(bool nodes[MAX_NODES], const char *path, const char *label) {
    char line[LINE_SIZE], *at = read_line(open_file(path, 0), label, line);
    if (!at) return false;
    bool is_listed[MAX_NODES] = {0};
    for (char *end;; at = end + (*end == ',')) {
        uint64_t node = strtoull(at, &end, 10);
        if (end == at) break;
        uint64_t last = *end == '-' ? strtoull(end + 1, &end, 10) : node;
        while (node <= last && node < MAX_NODES) is_listed[node++] = true;
    }
    for (int node = 0; node < MAX_NODES; node++) nodes[node] &= is_listed[node];
    return true;
}

/* Remove the nodes that `numactl --membind` has ruled out. */
static void keep_bound(bool nodes[MAX_NODES]) {
    int mode;
    unsigned long mask[MAX_NODES / LONG_BITS];
    if (syscall(SYS_get_mempolicy, &mode, mask, (long)MAX_NODES, NULL, 0L) ||
        (mode & MPOL_F_RELATIVE_NODES) || (mode & ~MPOL_MODE_FLAGS) != MPOL_BIND)
        return;
    for (int node = 0; node < MAX_NODES; node++)
        nodes[node] &= mask[node / LONG_BITS] >> node % LONG_BITS & 1;
}

/* Drivers before 595 crash when they are asked for a node that has no memory. A node that has no
 * CPUs is a coherent GPU's own memory, or memory such as CXL that the driver refuses. */
void cuda_find_host_nodes(struct cuda_space *cuda) {
    int nearest;
    if (cuda->driver.cuDeviceGetAttribute(&nearest, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID,
                                          cuda->device) || nearest < 0)
        nearest = 0;
    bool is_usable[MAX_NODES];
    memset(is_usable, true, sizeof is_usable);
    bool has_nodes = keep_listed(is_usable, NODES "online", "");

    /* The file has one distance for each node that is online. */
    uint64_t distances[MAX_NODES];
    char line[LINE_SIZE], *at = read_line(open_file(NODES "node%d/distance", nearest), "", line);
    for (int node = 0; node < MAX_NODES; node++)
        distances[node] = at && is_usable[node] ? strtoull(at, &at, 10) : node != nearest;

    has_nodes &= keep_listed(is_usable, NODES "has_cpu", "");
    keep_listed(is_usable, NODES "has_memory", "");
    keep_listed(is_usable, "proc/self/status", "Mems_allowed_list:");
    keep_bound(is_usable);
    for (int node = 0; node < MAX_NODES; node++) {
        if (!is_usable[node] || (!has_nodes && node != nearest)) continue;
        size_t place = cuda->host_node_count++;
        for (; place && distances[cuda->host_nodes[place - 1]] > distances[node]; place--)
            cuda->host_nodes[place] = cuda->host_nodes[place - 1];
        cuda->host_nodes[place] = (short)node;
    }
}

/* Return whether the node's free memory and reclaimable caches hold `size` bytes, or may. */
static bool has_room(int node, size_t size) {
    FILE *file = open_file(NODES "node%d/meminfo", node);
    if (!file) return true;
    char line[128], name[32];
    unsigned long long kibibytes, total = 0, spare = 0;
    while (fgets(line, sizeof line, file)) {
        if (sscanf(line, "Node %*u %31[^:]: %llu", name, &kibibytes) != 2) continue;
        if (!strcmp(name, "MemTotal")) total = kibibytes;
        bool is_cache = strstr(name, "ctive(file)") || !strcmp(name, "SReclaimable");
        if (is_cache || !strcmp(name, "MemFree")) spare += kibibytes;
    }
    fclose(file);
    return spare >= total / RESERVE_DIVISOR + (size >> 10);
}

/* The driver never falls back on another node, and makes the kernel swap a full one out before it
 * gives up. So the nodes that have room are asked first, and then the others. */
CUresult cuda_create_on_host(struct cuda_space *cuda, CUmemGenericAllocationHandle *handle,
                             size_t size, unsigned handle_types) {
    CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = handle_types,
        .location = cuda->location[OVS_SLOW],
    };
    size_t count = cuda->host_node_count;
    if (!count) return cuda->driver.cuMemCreate(handle, size, &properties, 0);
    bool was_asked[MAX_NODES] = {0};
    CUresult failure = CUDA_SUCCESS;
    for (size_t turn = 0; turn < 2 * count; turn++) {
        int node = properties.location.id = cuda->host_nodes[turn % count];
        if (was_asked[node] || (turn < count && count > 1 && !has_room(node, size))) continue;
        was_asked[node] = true;
        CUresult result = cuda->driver.cuMemCreate(handle, size, &properties, 0);
        if (!result) return result;
        if (failure != CUDA_ERROR_OUT_OF_MEMORY) failure = result;
    }
    return failure;
}
