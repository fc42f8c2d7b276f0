// variant: BACKWARD=0 TANH=0
// variant: BACKWARD=1 TANH=1
#include "gelu_product.cuh"

// GELU and its derivative, with nothing in common with the kernels' own.
INLINE double2 exact_gelu(double x) {
    constexpr double ROOT = 0.7978845608028654, CUBIC = 0.044715;
    double odd = TANH ? tanh(ROOT * (x + CUBIC * x * x * x)) : erf(x * 0.7071067811865476);
    double odd_derivative = ROOT * (TANH ? (1 - odd * odd) * (1 + 3 * CUBIC * x * x) : exp(-0.5 * x * x));
    return {0.5 * x * (1 + odd), 0.5 * (1 + odd + x * odd_derivative)};
}

// A block takes one sampled place in both outputs. The first is the last element, where tails go wrong.
KERNEL void spot_check_gelu_product(const Operands p, Buffer flag, i64 label, u64 seed) {
    __shared__ double scratch[32][2];
    i64 len = p.m * p.n, index = blockIdx.x == 0 ? len - 1 : draw(seed, blockIdx.x) % len, row = index / p.n, column = index % p.n;
    double sums[2] = {};
    for (i64 step = threadIdx.x; step < p.k; step += blockDim.x) {
        double term = (double)get(p.x, row * p.k + step) * get(p.weight, BACKWARD ? step * p.n + column : column * p.k + step);
        sums[0] += term, sums[1] += fabs(term);
    }
    block_sum(sums, scratch, threadIdx.x == 0);
    if (threadIdx.x != 0) return;

    // The tolerance of `spot_check_gemm`, and room for the kernels' GELU, which is within 1e-7.
    constexpr double TWO_ROUNDINGS = 0x1p-7, APPROXIMATION = 1e-6, FLOOR = 1e-37;
    double third = get(p.third, BACKWARD ? index : column), got = get(p.hidden, index), size = fabs(sums[0]) + (BACKWARD ? 0 : fabs(third));
    double tolerance = (TWO_ROUNDINGS + p.k * 0x1p-23) * size + (64 + p.k) * 0x1p-25 * sums[1], input = BACKWARD ? third : got;
    double2 gelu = exact_gelu(input);
    double expected = BACKWARD ? sums[0] * gelu.y : sums[0] + third;
    if (BACKWARD) tolerance = tolerance * fabs(gelu.y) + TWO_ROUNDINGS * fabs(expected) + APPROXIMATION * size;
    bool right = fabs(got - expected) <= tolerance + FLOOR &&
                 fabs(get(p.activated, index) - gelu.x) <= TWO_ROUNDINGS * fabs(gelu.x) + APPROXIMATION * fabs(input) + FLOOR;
    if (sums[1] + fabs(third) < 1e18 && !right) atomicMin((u32*)flag.data, (u32)label);
}
