// check_layers.cu for a library's products: many tokens, aligned rows, and no gain, gate or experts.
//
// A block takes a few tokens of one check. They share the weights' sums, which are larger than a token's own inputs.
#include "layer.cuh"

// `BATCH_TOKENS` in layer.rs.
constexpr int TOKENS = 4;

// What a thread sums for each token: a signed sum and a sum of squares from the inputs and from the outputs.
enum { EXPECTED, EXPECTED_SQUARES, FOUND, FOUND_SQUARES, INPUT_SQUARES, SUMS };
typedef float Totals[TOKENS][SUMS];

template <Element INPUT> INLINE void sum_inputs(const Check& check, const i64 (&tokens)[TOKENS], Totals& totals) {
    const int k = check.k;
    for (int column = 8 * threadIdx.x; column < k; column += 8 * blockDim.x) {
        float inputs[TOKENS][8], signed_sums[8], squares[8];
        UNROLL for (int own = 0; own < TOKENS; own++) load(check.x, INPUT, tokens[own] * k + column, inputs[own]);
        load(check.sums[0], F32, column, signed_sums);
        load(check.sums[0], F32, k + column, squares);
        UNROLL for (int own = 0; own < TOKENS; own++) UNROLL for (int i = 0; i < 8; i++) {
            const float input = inputs[own][i], square = input * input;
            totals[own][EXPECTED] += input * signed_sums[i];
            totals[own][EXPECTED_SQUARES] += square * squares[i];
            totals[own][INPUT_SQUARES] += square;
        }
    }
}

template <Element OUTPUT, bool ADDED> INLINE void sum_outputs(const Check& check, const i64 (&tokens)[TOKENS], Totals& totals) {
    constexpr int LANES = OUTPUT == F32 ? 4 : 8;
    for (int index = LANES * threadIdx.x; index < (int)check.count; index += LANES * blockDim.x) {
        float y[TOKENS][LANES], added[TOKENS][LANES] = {};
        UNROLL for (int own = 0; own < TOKENS; own++) {
            load(check.y, OUTPUT, tokens[own] * check.pitch + check.first + index, y[own]);
            if (ADDED) load(check.residual, F32, tokens[own] * check.n + check.first + index, added[own]);
        }
        const u32 signs = sign_bits(index);
        UNROLL for (int own = 0; own < TOKENS; own++) UNROLL for (int i = 0; i < LANES; i++) {
            totals[own][FOUND] += sign_at(signs, i) * (ADDED ? y[own][i] - added[own][i] : y[own][i]);
            totals[own][FOUND_SQUARES] += y[own][i] * y[own][i];
            if (ADDED) totals[own][FOUND_SQUARES] += added[own][i] * added[own][i];
        }
    }
}

KERNEL void __launch_bounds__(128, 6) check_batches(Buffer table, Buffer flag, i64 blocks_each) {
    __shared__ float scratch[32][TOKENS * SUMS];
    const Check& check = own_check(table, blocks_each);
    const i64 first = blockIdx.x % (u32)blocks_each * TOKENS;
    if (first >= check.tokens) return;
    i64 tokens[TOKENS];
    UNROLL for (int own = 0; own < TOKENS; own++) tokens[own] = min(first + own, check.tokens - 1);

    Totals totals = {};
    if (check.x.element == BF16) sum_inputs<BF16>(check, tokens, totals);
    else if (check.x.element == F16) sum_inputs<F16>(check, tokens, totals);
    else sum_inputs<F32>(check, tokens, totals);
    if (check.residual.data) sum_outputs<F32, true>(check, tokens, totals);
    else if (check.y.element == BF16) sum_outputs<BF16, false>(check, tokens, totals);
    else if (check.y.element == F16) sum_outputs<F16, false>(check, tokens, totals);
    else sum_outputs<F32, false>(check, tokens, totals);

    block_sum((float(&)[TOKENS * SUMS])totals, scratch, threadIdx.x == 0);
    if (threadIdx.x != 0) return;
    UNROLL for (const float (&sums)[SUMS] : totals) {
        Tolerance tolerance = check.tolerance;
        tolerance.floor += check.weight_underflow * sqrtf(sums[INPUT_SQUARES]);
        if (tolerance.is_broken_by({sums[EXPECTED], sums[EXPECTED_SQUARES]}, {sums[FOUND], sums[FOUND_SQUARES]})) atomicMin((u32*)flag.data, (u32)check.label);
    }
}
