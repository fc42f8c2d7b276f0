#include "common.cuh"

// Adds the `groups` rows of `partials`. A row holds `width` values for each target in turn; absent targets are skipped.
KERNEL void __launch_bounds__(1024)
    finish_sums(Buffer partials, Buffer first, Buffer second, Buffer third, i64 accumulating, i64 groups, i64 stride, i64 width) {
    __shared__ float warp_sums[32][33];
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    i64 column = blockIdx.x * 32ll + lane;
    float sum = 0;
    if (column < stride) {
        #pragma unroll 4
        for (i64 group = warp; group < groups; group += 32) sum += ((const float*)partials.data)[group * stride + column];
    }
    warp_sums[warp][lane] = sum;
    __syncthreads();
    sum = warp_sum(warp_sums[lane][warp]);
    column = blockIdx.x * 32ll + warp;
    if (lane != 0 || column >= stride) return;
    i64 position = column / width;
    float* target = (float*)(position == 0 ? first.data : position == 1 ? second.data : third.data);
    if (!target) return;
    if (accumulating >> position & 1) sum += target[column % width];
    target[column % width] = sum;
}
