// Plain, pitched and stream-ordered memory; plain, cooperative and graph launches; a texture.
#include <cassert>
#include <cstdio>
#include <vector>

#define OK(call) assert((call) == cudaSuccess)
constexpr unsigned COUNT = 1 << 22, BYTES = COUNT * sizeof(unsigned), ROW = 1 << 14;

__global__ void stir(const unsigned *source, unsigned *target) {
    unsigned threads = gridDim.x * blockDim.x;
    for (unsigned at = blockIdx.x * blockDim.x + threadIdx.x; at < COUNT; at += threads)
        target[at] = source[(at + 12345) % COUNT] * 3 + at;
}

__global__ void count(cudaTextureObject_t texture, unsigned *total) {
    atomicAdd(total + threadIdx.x, tex1Dfetch<unsigned>(texture, threadIdx.x * 999));
}

int main() {
    unsigned *plain, *pitched, *passing;
    size_t pitch;
    cudaStream_t stream = cudaStreamPerThread;
    OK(cudaMalloc(&plain, BYTES));
    OK(cudaMallocPitch(&pitched, &pitch, ROW, BYTES / ROW));
    OK(cudaMemset(plain, 1, BYTES));

    cudaResourceDesc resource = {cudaResourceTypeLinear};
    resource.res.linear = {pitched, cudaCreateChannelDesc<unsigned>(), BYTES};
    cudaTextureDesc reading = {};
    cudaTextureObject_t texture;
    OK(cudaCreateTextureObject(&texture, &resource, &reading, nullptr));

    cudaGraph_t graph;
    cudaGraphExec_t executable;
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    stir<<<256, 256, 0, stream>>>(pitched, plain);
    OK(cudaMemcpyAsync(plain, pitched + COUNT / 2, BYTES / 4, cudaMemcpyDeviceToDevice, stream));
    OK(cudaMemsetAsync(plain + COUNT / 2, 7, BYTES / 8, stream));
    count<<<4, 256, 0, stream>>>(texture, plain);
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiate(&executable, graph));

    for (int step = 0; step < 800; step++) {
        OK(cudaMallocAsync(&passing, BYTES, stream));
        void *arguments[] = {&plain, &passing};
        OK(cudaLaunchCooperativeKernel((void *)stir, 64, 256, arguments, 0, stream));
        OK(cudaMemcpy2DAsync(pitched, pitch, passing, ROW, ROW, BYTES / ROW, cudaMemcpyDefault,
                             stream));
        OK(cudaFreeAsync(passing, stream));
        OK(cudaGraphLaunch(executable, stream));
        if (step % 2) OK(cudaStreamSynchronize(stream)); // or all would be queued between two moves
    }
    std::vector<unsigned> result(COUNT);
    OK(cudaMemcpy(result.data(), plain, BYTES, cudaMemcpyDeviceToHost));
    unsigned long long digest = 0;
    for (unsigned value : result) digest = digest * 1000003 + value;
    printf("%llx\n", digest);
    OK(cudaDeviceReset());
}
