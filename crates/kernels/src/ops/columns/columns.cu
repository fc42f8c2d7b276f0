// variant: FIRST=BF16 REST=BF16 LANES=8 TANH=0
// variant: FIRST=F32 REST=F16 LANES=1 TANH=1
#include "common.cuh"
#include "gelu.cuh"

constexpr int WARPS = 8, ROWS_PER_BLOCK = 64, ROWS_IN_FLIGHT = 4;

// A block takes 32 * LANES columns of ROWS_PER_BLOCK rows, and leaves one row of `partials`. With GELU, what is summed
// is `first * gelu'(second)`, which is also written to `third`, and `gelu(second)` is written to `fourth`.
template <bool GELU>
INLINE void sum_columns(const Buffer& first, const Buffer& second, const Buffer& third, const Buffer& fourth,
                        const Buffer& partials, i64 rows, i64 width) {
    __shared__ float warp_sums[WARPS][32 * LANES];
    u32 tiles = (width + 32 * LANES - 1) / (32 * LANES), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    i64 group = blockIdx.x / tiles, tile_start = (i64)(blockIdx.x % tiles) * 32 * LANES, column = tile_start + lane * LANES;
    float sums[LANES] = {};
    for (int step = 0; step < ROWS_PER_BLOCK && column < width; step += WARPS * ROWS_IN_FLIGHT) {
        i64 first_row = group * ROWS_PER_BLOCK + step + warp * ROWS_IN_FLIGHT;
        float values[ROWS_IN_FLIGHT][LANES], inputs[ROWS_IN_FLIGHT][LANES];
        UNROLL for (int r = 0; r < ROWS_IN_FLIGHT; r++) {
            // Rows past the end load the last row again, which keeps the loads free of branches.
            i64 index = min(first_row + r, rows - 1) * width + column;
            load(first, FIRST, index, values[r]);
            if (GELU) load(second, REST, index, inputs[r]);
        }
        UNROLL for (int r = 0; r < ROWS_IN_FLIGHT; r++) {
            if (first_row + r >= rows) break;
            UNROLL for (int i = 0; i < LANES; i++) {
                if (GELU) values[r][i] *= gelu_derivative(inputs[r][i]), inputs[r][i] = gelu_value(inputs[r][i]);
                sums[i] += values[r][i];
            }
            if (GELU) store(third, REST, (first_row + r) * width + column, values[r]);
            if (GELU) store(fourth, FIRST, (first_row + r) * width + column, inputs[r]);
        }
    }
    UNROLL for (int i = 0; i < LANES; i++) warp_sums[warp][lane * LANES + i] = sums[i];
    __syncthreads();
    if (threadIdx.x >= 32 * LANES || tile_start + threadIdx.x >= width) return;
    float total = 0;
    UNROLL for (int w = 0; w < WARPS; w++) total += warp_sums[w][threadIdx.x];
    ((float*)partials.data)[group * width + tile_start + threadIdx.x] = total;
}

KERNEL void column_sums(Buffer x, Buffer, Buffer, Buffer, Buffer partials, i64 rows, i64 width) {
    sum_columns<false>(x, x, x, x, partials, rows, width);
}

KERNEL void gelu_backward(Buffer gradient, Buffer x, Buffer x_gradient, Buffer y, Buffer partials, i64 rows, i64 width) {
    sum_columns<true>(gradient, x, x_gradient, y, partials, rows, width);
}
