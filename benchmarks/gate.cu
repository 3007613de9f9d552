// This measures what the interposer adds to a launch. Under `overspill run`, one process launches
// through it and past it in turn, which leaves out differences between processes. It prints JSON.
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

__global__ void nothing(int *) {}

int main() {
    const int rounds = 401, launches = 500;
    const char *libraries[] = {"libcuda_real.so", "libcuda.so.1"};
    std::vector<double> seconds[2];
    int *memory;
    void *parameters[] = {&memory};
    cudaFunction_t kernel;
    if (cudaMalloc(&memory, sizeof *memory) || cudaGetFuncBySymbol(&kernel, (void *)nothing)) return 1;
    for (int turn = 0; turn < 2 * rounds; turn++) {
        void *library = dlopen(libraries[turn % 2], RTLD_NOW | RTLD_NOLOAD);
        if (!library) return 1;
        auto launch = (decltype(&cuLaunchKernel))dlsym(library, "cuLaunchKernel");
        auto start = std::chrono::steady_clock::now();
        for (int i = 0; i < launches; i++) launch(kernel, 1, 1, 1, 1, 1, 1, 0, 0, parameters, 0);
        std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
        seconds[turn % 2].push_back(taken.count() / launches);
        if (cudaDeviceSynchronize()) return 1;
    }
    for (auto &side : seconds) std::sort(side.begin(), side.end());
    printf("{\"past\": %g, \"through\": %g}\n", seconds[0][rounds / 2], seconds[1][rounds / 2]);
}
