// One planted fault for each case of sanitizer_logs.py. Usage: faults CASE [BYTES | INDEX | exit3]
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cuda.h>
#include <fstream>
#include <nvrtc.h>
#include <sstream>
#include <string>

__global__ void write_at(int *buffer, int index) { buffer[index] = 7; }

__global__ void read_at(const double *buffer, int index, double *out) { *out = buffer[index]; }

__global__ void write_shared(int index, int *out) {
    extern __shared__ int tile[];
    tile[index] = 7;
    __syncthreads();
    *out = tile[0];
}

__global__ void race(int *out) {
    __shared__ int tile[64];
    tile[threadIdx.x] = threadIdx.x;
    out[threadIdx.x] = tile[63 - threadIdx.x];
}

__global__ void wrong_mask(int *out) {
    unsigned mask = __ballot_sync(0xffffffff, threadIdx.x < 16);
    if (threadIdx.x <= 16) {
        out[threadIdx.x] = 1;
        __syncwarp(mask);
    }
}

__device__ __forceinline__ void store(int *buffer, int index) { buffer[index] = 7; }

__global__ void write_through_helper(int *buffer) { store(buffer, 256 + threadIdx.x); }

__global__ void trap() { __trap(); }

// Writes one element past a pooled allocation whose neighbours are live.
static void overrun_pool(int bytes) {
    int *buffers[3];
    for (int *&buffer : buffers) cudaMallocAsync(&buffer, bytes, 0);
    write_at<<<1, 1>>>(buffers[1], bytes / 4);
    for (int *buffer : buffers) cudaFreeAsync(buffer, 0);
}

// Does what `sanitize::planted_write` does, with the same kernel source.
static int planted(unsigned index) {
    std::stringstream source;
    source << std::ifstream("planted.cu").rdbuf();
    nvrtcProgram program;
    nvrtcCreateProgram(&program, source.str().c_str(), "planted.cu", 0, nullptr, nullptr);
    const char *option = "--generate-line-info";
    nvrtcCompileProgram(program, 1, &option);
    size_t size;
    nvrtcGetPTXSize(program, &size);
    std::string ptx(size, 0);
    nvrtcGetPTX(program, ptx.data());
    CUmodule module;
    CUfunction kernel;
    cuModuleLoadData(&module, ptx.data());
    cuModuleGetFunction(&kernel, module, "planted_write");
    unsigned *buffers[3], value = 0x5c0ce, values[128];
    for (unsigned *&buffer : buffers) cudaMallocAsync(&buffer, sizeof values, 0);
    cudaMemsetAsync(buffers[1], 0, sizeof values);
    void *arguments[] = {&buffers[1], &index, &value};
    cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr);
    if (cudaMemcpy(values, buffers[1], sizeof values, cudaMemcpyDeviceToHost) != cudaSuccess) return 1;
    printf("planted_write: the last element holds %#x\n", values[127]);
    return 0;
}

int main(int argc, char **argv) {
    std::string name = argv[1];
    if (name == "no_cuda") return 0;
    int *buffer, copied;
    cudaMalloc(&buffer, 1024);
    if (name == "planted") return planted(atoi(argv[2]));
    if (name == "write") write_at<<<1, 1>>>(buffer, 256);
    else if (name == "read") read_at<<<1, 1>>>((double *)buffer, -2, (double *)buffer);
    else if (name == "shared") write_shared<<<1, 1, 64>>>(4096, buffer);
    else if (name == "misaligned") write_at<<<1, 1>>>((int *)((char *)buffer + 1), 0);
    else if (name == "helper") write_through_helper<<<1, 3>>>(buffer);
    else if (name == "api") write_at<<<dim3(1, 65536), 1>>>(buffer, 0);
    else if (name == "race") race<<<1, 64>>>(buffer);
    else if (name == "uninitialized") read_at<<<1, 1>>>((double *)buffer, 1, (double *)buffer);
    else if (name == "mask") wrong_mask<<<1, 32>>>(buffer);
    else if (name == "flood") write_through_helper<<<1, 128>>>(buffer);
    else if (name == "copy_uninitialized") cudaMemcpy(&copied, buffer, sizeof copied, cudaMemcpyDeviceToHost);
    else if (name == "trap") trap<<<1, 1>>>();
    else if (name == "pool") overrun_pool(atoi(argv[2]));
    else write_at<<<1, 1>>>(buffer, 0);
    cudaDeviceSynchronize();
    if (name == "segfault") raise(SIGSEGV);
    cudaFree(buffer);
    return name == "exit3" || (argc > 2 && argv[2] == std::string("exit3")) ? 3 : 0;
}
