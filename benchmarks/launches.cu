// The most launch-bound program there is: empty kernels from C. It prints its best time as JSON.
#include <algorithm>
#include <chrono>
#include <cstdio>

__global__ void nothing(int *) {}

int main() {
    int *memory;
    double best = 1e9;
    cudaMalloc(&memory, sizeof *memory);
    for (int round = 0; round < 10; round++) {
        auto start = std::chrono::steady_clock::now();
        for (int launch = 0; launch < 20000; launch++) nothing<<<1, 1>>>(memory);
        if (cudaDeviceSynchronize()) return 1;
        std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
        best = std::min(best, taken.count());
    }
    printf("{\"20,000 empty launches from C\": %.6f}\n", best);
}
