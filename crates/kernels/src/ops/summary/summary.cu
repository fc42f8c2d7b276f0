// variant: INPUT=F32 LANES=4
// variant: INPUT=F16 LANES=1
#include "common.cuh"

// Each block leaves its sum of squares and its largest magnitude.
KERNEL void summary(Buffer x, Buffer partials) {
    __shared__ float scratch[32][1], warp_largest[32];
    float squares[1] = {}, largest = 0;
    #pragma unroll 4
    for (i64 index = thread_index() * LANES; index < x.len; index += (i64)gridDim.x * blockDim.x * LANES) {
        float values[LANES];
        load(x, INPUT, index, values);
        UNROLL for (int i = 0; i < LANES; i++) {
            squares[0] += values[i] * values[i];
            largest = fmaxf(largest, values[i] == values[i] ? fabsf(values[i]) : INFINITY);
        }
    }
    largest = warp_max(largest);
    if (threadIdx.x % 32 == 0) warp_largest[threadIdx.x / 32] = largest;
    block_sum(squares, scratch);
    if (threadIdx.x != 0) return;
    for (int warp = 1; warp < blockDim.x / 32; warp++) largest = fmaxf(largest, warp_largest[warp]);
    ((float2*)partials.data)[blockIdx.x] = {squares[0], largest};
}
