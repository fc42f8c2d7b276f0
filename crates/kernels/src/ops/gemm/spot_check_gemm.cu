// The twins of the CPU code in spot_check.rs. They call no library.
// variant: INPUT=BF16
// variant: INPUT=F32
#include "common.cuh"

// The twin of `position` in spot_check.rs.
INLINE void position(const View& c, u64 seed, int sample, i64& matrix, i64& row, i64& column) {
    i64 rows = c.dims[2], columns = c.dims[3], len = c.dims[0] * c.dims[1] * rows * columns;
    i64 index = sample == 0 ? len - 1 : draw(seed, sample) % len;
    matrix = index / columns / rows, row = index / columns % rows, column = index % columns;
}

KERNEL void sample_outputs(View c, Buffer values, u64 seed) {
    i64 matrix, row, column;
    position(c, seed, threadIdx.x, matrix, row, column);
    set(values, threadIdx.x, get(c, matrix, row, column));
}

// A block takes one sampled output.
KERNEL void __launch_bounds__(1024)
    spot_check_gemm(View a, View b, View c, Buffer bias, Buffer before, Buffer flag, i64 label, u64 seed, float alpha,
                    double of_result, double of_terms, double floor, double limit) {
    __shared__ double scratch[32][2];
    i64 matrix, row, column;
    position(c, seed, blockIdx.x, matrix, row, column);
    i64 left = offset(a, matrix, row, 0), right = offset(b, matrix, 0, column);
    // All loads are asked for before any is used.
    constexpr int AT_ONCE = 4;
    const float got = get(c, matrix, row, column), added = bias.data ? get(bias, column) : before.data ? get(before, blockIdx.x) : 0;
    double sums[2] = {};
    for (i64 first = threadIdx.x; first < a.dims[3]; first += AT_ONCE * blockDim.x) {
        float factors[AT_ONCE][2][1];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const i64 step = min(first + i * blockDim.x, a.dims[3] - 1);
            load(a.buffer, INPUT, left + step * a.strides[3], factors[i][0]);
            load(b.buffer, INPUT, right + step * b.strides[2], factors[i][1]);
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const double term = first + i * blockDim.x < a.dims[3] ? (double)factors[i][0][0] * factors[i][1][0] : 0;
            sums[0] += term, sums[1] += fabs(term);
        }
    }
    block_sum(sums, scratch, threadIdx.x == 0);
    if (threadIdx.x != 0) return;
    double product = alpha * sums[0];
    double size = fabs(product) + fabs(added), tolerance = of_result * size + of_terms * sums[1] * fabsf(alpha) + floor;
    bool right_value = fabs(got - product - added) <= tolerance;
    if (size < limit && sums[1] < 1e37 && !right_value) atomicMin((u32*)flag.data, (u32)label);
}
