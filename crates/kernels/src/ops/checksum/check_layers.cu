// The twin of the CPU code in layer.rs. One launch checks all the layers of a pass.
#include "layer.cuh"
#include "matrix.cuh"

// Where the block's sums are: a signed sum and a sum of squares for each product, from its inputs and then from its
// outputs, and the squares of the inputs before and after their gain.
enum { EXPECTED = 0, FOUND = 4, RAW_SQUARES = 8, INPUT_SQUARES, SUMS };

INLINE void sum_inputs(const Check& check, i64 token, float (&sums)[SUMS]) {
    const int k = check.k;
    i64 own = 0;
    if (check.experts.data) own = ((const u32*)check.experts.data)[token] * check.expert_pitch, token = (u32)token / (u32)check.fan_out;
    for (int column = 8 * threadIdx.x; column < k; column += 8 * blockDim.x) {
        float inputs[8], signed_sums[8], squares[8];
        load_run(check.x, token, k, column, inputs);
        if (check.gain.data) {
            float gains[8];
            load_run(check.gain, 0, k, column, gains);
            UNROLL for (int i = 0; i < 8; i++) {
                sums[RAW_SQUARES] += inputs[i] * inputs[i];
                inputs[i] *= gains[i];
                if (check.normed_as != F32) inputs[i] = unpack(check.normed_as, pack(check.normed_as, inputs[i], 0)).x;
            }
        }
        UNROLL for (int i = 0; i < 8; i++) sums[INPUT_SQUARES] += inputs[i] * inputs[i];
        UNROLL for (int half = 0; half < 2; half++) {
            if (!check.sums[half].data) break;
            const Buffer rows = {check.sums[half].data + 4 * own, 0, F32};
            load_run(rows, 0, k, column, signed_sums);
            load_run(rows, 1, k, column, squares);
            UNROLL for (int i = 0; i < 8; i++) {
                sums[EXPECTED + 2 * half] += inputs[i] * signed_sums[i];
                sums[EXPECTED + 2 * half + 1] += inputs[i] * inputs[i] * squares[i];
            }
        }
    }
}

// Returns whether each of this thread's outputs follows from its products, if those were kept.
template <int LANES> INLINE bool sum_outputs(const Check& check, i64 token, float (&sums)[SUMS]) {
    const i64 start = token * check.n + check.first, y_start = token * check.pitch + check.first;
    const bool gated = check.sums[1].data, kept = check.products.data;
    const float limit = check.y.element == F16 ? 6e4f : 1e37f;
    bool follows = true;
    for (int index = LANES * threadIdx.x; index < (int)check.count; index += LANES * blockDim.x) {
        float y[LANES], added[LANES] = {}, products[2][LANES] = {};
        if (check.residual.data) load(check.residual, F32, start + index, added);
        if (kept) load(check.products, F32, start + index, products[0]);
        if (gated) load(check.products, F32, check.tokens * check.n + start + index, products[1]);
        load(check.y, check.y.element, y_start + index, y);
        const u32 signs = sign_bits(index);
        if (!kept) UNROLL for (int i = 0; i < LANES; i++) {
            sums[FOUND] += sign_at(signs, i) * (y[i] - added[i]);
            sums[FOUND + 1] += y[i] * y[i] + added[i] * added[i];
        } else UNROLL for (int i = 0; i < LANES; i++) {
            UNROLL for (int half = 0; half < 2; half++) {
                sums[FOUND + 2 * half] += sign_at(signs, i) * products[half][i];
                sums[FOUND + 2 * half + 1] += products[half][i] * products[half][i];
            }
            float value = gated ? silu(products[0][i]) * products[1][i] : products[0][i], size = fabsf(value) + fabsf(added[i]);
            follows &= fabsf(y[i] - value - added[i]) <= check.output_error * size + check.output_floor || !(size < limit);
        }
    }
    return follows;
}

// A block takes one token of one check.
KERNEL void __launch_bounds__(512, 2) check_layers(Buffer table, Buffer flag, i64 blocks_each) {
    __shared__ float scratch[32][SUMS];
    const Check& check = own_check(table, blocks_each);
    const i64 token = blockIdx.x % (u32)blocks_each;
    if (token >= check.tokens) return;

    float sums[SUMS] = {};
    sum_inputs(check, token, sums);
    const bool is_aligned = (check.n | check.pitch) % 8 == 0 && ((u64)check.y.data | (u64)check.residual.data) % 16 == 0;
    bool is_right = is_aligned ? sum_outputs<8>(check, token, sums) : sum_outputs<1>(check, token, sums);
    block_sum(sums, scratch, threadIdx.x == 0);
    if (threadIdx.x == 0) {
        const float scale = check.gain.data ? rsqrtf(sums[RAW_SQUARES] / check.k + check.eps) : 1;
        Tolerance tolerance = check.tolerance;
        tolerance.floor += check.weight_underflow * scale * sqrtf(sums[INPUT_SQUARES]);
        UNROLL for (int half = 0; half < 2; half++) {
            const float2 expected = {scale * sums[EXPECTED + 2 * half], scale * scale * sums[EXPECTED + 2 * half + 1]};
            if (check.sums[half].data) is_right &= !tolerance.is_broken_by(expected, {sums[FOUND + 2 * half], sums[FOUND + 2 * half + 1]});
        }
    }
    if (!is_right) atomicMin((u32*)flag.data, (u32)check.label);
}
