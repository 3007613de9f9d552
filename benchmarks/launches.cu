// This is the most launch-bound program there is: it launches empty kernels from C.
// For each line of its input, it prints a time as JSON.
#include <chrono>
#include <cstdio>

__global__ void nothing(int *) {}

int main() {
    int *memory;
    cudaMalloc(&memory, sizeof *memory);
    while (getchar() != EOF) {
        auto start = std::chrono::steady_clock::now();
        for (int launch = 0; launch < 5000; launch++) nothing<<<1, 1>>>(memory);
        if (cudaDeviceSynchronize()) return 1;
        std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
        printf("{\"5,000 empty launches from C\": %.6f}\n", taken.count());
        fflush(stdout);
    }
}
