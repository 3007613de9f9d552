/* This file wraps CUDA graphs. It collects the pointers that their kernels take, and charges for
 * the memory that they allocate themselves. */
#include <stdlib.h>

#include "interposer.h"

static struct graph {
    word executable;
    struct pointers pointers;
} *graphs;
static size_t count, capacity;
static atomic_bool some_allocate;

static void walk(CUgraph graph, struct pointers *into);

static void visit(CUgraphNode node, struct pointers *into) {
    CUgraphNodeType type;
    CUDA_KERNEL_NODE_PARAMS kernel;
    CUgraph child;
    if (real.cuGraphNodeGetType(node, &type)) return;
    if (type == CU_GRAPH_NODE_TYPE_MEM_ALLOC) some_allocate = true;
    if (type == CU_GRAPH_NODE_TYPE_GRAPH && !real.cuGraphChildGraphNodeGetGraph(node, &child))
        walk(child, into);
    if (type == CU_GRAPH_NODE_TYPE_KERNEL && !real.cuGraphKernelNodeGetParams_v2(node, &kernel))
        find_pointers(kernel.func ? kernel.func : (CUfunction)kernel.kern, kernel.kernelParams,
                      kernel.extra, into);
}

static void walk(CUgraph graph, struct pointers *into) {
    size_t node_count = 0;
    if (real.cuGraphGetNodes(graph, NULL, &node_count) || !node_count) return;
    CUgraphNode *nodes = calloc(node_count, sizeof *nodes);
    if (nodes && !real.cuGraphGetNodes(graph, nodes, &node_count))
        for (size_t i = 0; i < node_count; i++) visit(nodes[i], into);
    free(nodes);
}

static struct graph *find(word executable) {
    for (size_t i = 0; i < count; i++)
        if (graphs[i].executable == executable) return &graphs[i];
    return NULL;
}

static void learn(word executable, word source) {
    lock();
    struct graph *graph = find(executable);
    if (!graph && grow(&graphs, count, &capacity, sizeof *graphs))
        *(graph = &graphs[count++]) = (struct graph){.executable = executable};
    if (graph) {
        graph->pointers.count = 0;
        walk((CUgraph)source, &graph->pointers);
    }
    unlock();
}

static CUresult instantiate(const struct call *call) {
    CUresult result = gated(call);
    if (!result) learn(*(word *)call->words[0], call->words[1]);
    return result;
}

/* Some programs update a graph at every step, so this does no extra work while everything fits. */
static CUresult update(const struct call *call) {
    CUresult result = gated(call);
    if (!result && is_sampling()) learn(call->words[0], call->words[1]);
    return result;
}

static CUresult destroy(const struct call *call) {
    lock();
    struct graph *graph = find(call->words[0]);
    if (graph) {
        free(graph->pointers.items);
        *graph = graphs[--count];
    }
    unlock();
    return call_driver(call);
}

static void charge_graph_memory(struct device *device, uint64_t bytes) {
    if (bytes == device->graph_bytes) return;
    if (bytes > device->graph_bytes)
        record_diagnostic(DIAGNOSTIC_GRAPH_MEMORY, bytes - device->graph_bytes);
    device->graph_bytes = bytes;
    if (charge_unpaged(device, (int64_t)(bytes - device->graph_bytes_charged)))
        device->graph_bytes_charged = bytes;
    else
        warn_user("the memory that graphs allocate themselves takes GPU %d past its budget. Raise "
            "--budget.", device->ordinal);
}

/* The driver takes this memory at a launch, so it can only be charged afterwards. */
static void follow_graph_memory(void) {
    enter();
    struct context *context = current_context();
    struct device *device = context ? device_open(context->ordinal) : NULL;
    CUgraphMem_attribute reserved = CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT;
    cuuint64_t bytes;
    if (device && !real.cuDeviceGetGraphMemAttribute(device->ordinal, reserved, &bytes))
        charge_graph_memory(device, bytes);
    leave(CUDA_SUCCESS);
}

static CUresult changes_memory(const struct call *call) {
    CUresult result = gated(call);
    if (some_allocate) follow_graph_memory();
    return result;
}

static CUresult launch(const struct call *call) {
    CUresult result = changes_memory(call);
    if (!trusts_launches()) note_unknown_write();
    if (result || !is_sampling() || !try_lock()) return result;
    struct graph *graph = find(call->words[0]);
    if (graph) count_hits(&graph->pointers);
    unlock();
    return result;
}

HANDLE(instantiate, cuGraphInstantiate);
HANDLE(instantiate, cuGraphInstantiate_v2);
HANDLE(instantiate, cuGraphInstantiateWithFlags);
HANDLE_PTSZ(instantiate, cuGraphInstantiateWithParams);
HANDLE(update, cuGraphExecUpdate);
HANDLE(update, cuGraphExecUpdate_v2);
HANDLE(destroy, cuGraphExecDestroy);
HANDLE(changes_memory, cuDeviceGraphMemTrim);
HANDLE_PTSZ(changes_memory, cuGraphUpload);
HANDLE_PTSZ(launch, cuGraphLaunch);
