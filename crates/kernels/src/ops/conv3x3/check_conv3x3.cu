// variant: BACKWARD=0
// variant: BACKWARD=1
#include "conv3x3.cuh"

// A block takes one sampled output. The first is the last element, where borders and tails go wrong.
KERNEL void spot_check_conv3x3(const Operands p, Buffer flag, i64 label, u64 seed) {
    __shared__ double scratch[32][2];
    const i64 index = blockIdx.x == 0 ? p.y.len - 1 : draw(seed, blockIdx.x) % p.y.len, pixel = index / p.n, channel = index % p.n;
    const i64 terms = TAPS * p.k, direction = BACKWARD ? -1 : 1;
    double sums[2] = {};
    for (i64 step = threadIdx.x; step < terms; step += blockDim.x) {
        const i64 tap = step / p.k, other = step % p.k, down = direction * (tap / 3 - 1), across = direction * (tap % 3 - 1);
        const i64 line = pixel / p.width % p.height + down, place = pixel % p.width + across;
        if (line < 0 || line >= p.height || place < 0 || place >= p.width) continue;
        const float x = get(p.x, (pixel + down * p.width + across) * p.k + other);
        const double term = BACKWARD ? (double)x * get(p.weight, (other * TAPS + tap) * p.n + channel) : (double)relu(x) * get(p.weight, channel * terms + step);
        sums[0] += term;
        sums[1] += fabs(term);
    }
    block_sum(sums, scratch, threadIdx.x == 0);
    if (threadIdx.x != 0) return;

    // The tolerance of `spot_check_gemm`.
    constexpr double TWO_ROUNDINGS = 0x1p-7, FLOOR = 1e-37;
    const double bias = BACKWARD ? 0 : get(p.third, channel);
    const double expected = BACKWARD && !(get(p.third, index) > 0) ? 0 : sums[0] + bias;
    const double tolerance = (TWO_ROUNDINGS + terms * 0x1p-23) * (fabs(sums[0]) + fabs(bias)) + (64 + terms) * 0x1p-25 * sums[1];
    const bool right = fabs(get(p.y, index) - expected) <= tolerance + FLOOR;
    if (sums[1] + fabs(bias) < 1e18 && !right) atomicMin((u32*)flag.data, (u32)label);
}
