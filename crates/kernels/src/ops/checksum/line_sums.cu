// The twins of the CPU code in gemm.rs. `matrix` is as stored, with contiguous rows.
// variant: ELEMENT=BF16 LANES=8
// variant: ELEMENT=F32 LANES=1
#include "checksum.cuh"

// The twin of `SMALLEST_SQUARE` in gemm.rs.
constexpr float SMALLEST_SQUARE = 1e-36f;

// Rows that a thread has in flight. The twin of `ROWS` in gemm.rs.
constexpr int ROWS = 4;

template <int N> INLINE void load_factors(const Buffer& weights, i64 first, float2 (&factors)[N]) {
    if (weights.data) return load(weights, F32, 2 * first, (float (&)[2 * N])factors);
    const u32 signs = sign_bits(first);
    UNROLL for (int i = 0; i < N; i++) factors[i] = {sign_at(signs, i), 1};
}

INLINE void add_term(float2& sums, float value, float2 factors) {
    sums.x += value * factors.x;
    sums.y += (value * value + SMALLEST_SQUARE) * factors.y;
}

// A warp takes a few rows, which share the loads of their factors.
KERNEL void sum_rows(View matrix, Buffer weights, Buffer result) {
    const i64 top = thread_index() / 32 * ROWS, rows = matrix.dims[2];
    if (top >= rows) return;
    float2 sums[ROWS] = {};
    #pragma unroll 2
    for (i64 column = threadIdx.x % 32 * LANES; column < matrix.dims[3]; column += 32 * LANES) {
        float values[ROWS][LANES];
        float2 factors[LANES];
        UNROLL for (int row = 0; row < ROWS; row++) load(matrix.buffer, ELEMENT, min(top + row, rows - 1) * matrix.strides[2] + column, values[row]);
        load_factors(weights, column, factors);
        UNROLL for (int row = 0; row < ROWS; row++) UNROLL for (int i = 0; i < LANES; i++) add_term(sums[row], values[row][i], factors[i]);
    }
    UNROLL for (int row = 0; row < ROWS; row++) {
        const float2 total = {warp_sum(sums[row].x), warp_sum(sums[row].y)};
        if (threadIdx.x % 32 == 0 && top + row < rows) ((float2*)result.data)[top + row] = total;
    }
}

// A block takes `32 * LANES` columns of `height` rows, and its eight warps take turns at those. `result` starts as zeros.
KERNEL void __launch_bounds__(256) sum_down_columns(View matrix, Buffer weights, Buffer result, i64 height) {
    constexpr int WARPS = 8, WIDTH = 32 * LANES;
    __shared__ float2 warp_sums[WARPS][WIDTH];
    const u32 strips = (matrix.dims[3] + WIDTH - 1) / WIDTH, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const i64 top = blockIdx.x / strips * height, end = min(top + height, matrix.dims[2]);
    const i64 left = (i64)(blockIdx.x % strips) * WIDTH, column = left + lane * LANES;
    float2 sums[LANES] = {};
    for (i64 first = top + warp * ROWS; first < end && column < matrix.dims[3]; first += WARPS * ROWS) {
        float values[ROWS][LANES];
        float2 factors[ROWS][1];
        UNROLL for (int row = 0; row < ROWS; row++) {
            load(matrix.buffer, ELEMENT, min(first + row, end - 1) * matrix.strides[2] + column, values[row]);
            load_factors(weights, min(first + row, end - 1), factors[row]);
        }
        UNROLL for (int row = 0; row < ROWS; row++) {
            if (first + row < end) UNROLL for (int i = 0; i < LANES; i++) add_term(sums[i], values[row][i], factors[row][0]);
        }
    }
    UNROLL for (int i = 0; i < LANES; i++) warp_sums[warp][lane * LANES + i] = sums[i];
    __syncthreads();
    for (int index = threadIdx.x; index < 2 * min((i64)WIDTH, matrix.dims[3] - left); index += blockDim.x) {
        float total = 0;
        UNROLL for (int other = 0; other < WARPS; other++) total += ((const float*)warp_sums[other])[index];
        atomicAdd((float*)result.data + 2 * left + index, total);
    }
}

// `added` has the sums of each row before the product, or those of the one row of a bias, or is absent.
KERNEL void compare_sums(Buffer expected, Buffer found, Buffer added, float alpha, Tolerance tolerance, Buffer flag, i64 label) {
    const i64 row = thread_index();
    if (2 * row >= found.len) return;
    const float2 product = ((const float2*)expected.data)[row], outputs = ((const float2*)found.data)[row];
    const float2 other = added.data ? ((const float2*)added.data)[added.len > 2 ? row : 0] : float2{0, 0};
    if (tolerance.is_broken_by({alpha * product.x, alpha * alpha * product.y}, {outputs.x - other.x, outputs.y + other.y}))
        atomicMin((u32*)flag.data, (u32)label);
}
