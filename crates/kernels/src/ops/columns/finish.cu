#include "common.cuh"

// A row of partial sums holds `width` values for each target in turn. Absent targets are skipped.
INLINE void deliver(float sum, i64 column, const Buffer& first, const Buffer& second, const Buffer& third, i64 accumulating, i64 width) {
    const int position = (column >= width) + (column >= 2 * width);
    float* target = (float*)(position == 0 ? first.data : position == 1 ? second.data : third.data);
    if (!target) return;
    target += column - position * width;
    *target = accumulating >> position & 1 ? sum + *target : sum;
}

// Adds the `groups` rows of `partials`. A block takes 32 columns.
KERNEL void __launch_bounds__(1024)
    finish_sums(Buffer partials, Buffer first, Buffer second, Buffer third, i64 accumulating, i64 groups, i64 stride, i64 width) {
    __shared__ float warp_sums[32][33];
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    i64 column = blockIdx.x * 32ll + lane;
    float sum = 0;
    if (column < stride) {
        #pragma unroll 8
        for (i64 group = warp; group < groups; group += 32) sum += ((const float*)partials.data)[group * stride + column];
    }
    warp_sums[warp][lane] = sum;
    __syncthreads();
    sum = warp_sum(warp_sums[lane][warp]);
    column = blockIdx.x * 32ll + warp;
    if (lane == 0 && column < stride) deliver(sum, column, first, second, third, accumulating, width);
}

// The same for one row, which may be as long as a whole weight. A thread takes a column.
KERNEL void finish_one_sum(Buffer partials, Buffer first, Buffer second, Buffer third, i64 accumulating, i64, i64 stride, i64 width) {
    const i64 column = thread_index();
    if (column < stride) deliver(((const float*)partials.data)[column], column, first, second, third, accumulating, width);
}
