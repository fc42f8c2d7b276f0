// What a warp does with 16 rows of a head that is `HEAD` wide. Every attention kernel is built from these.
#pragma once
#include "mma.cuh"

constexpr int TILE = 16, CHUNK = TF32 ? 32 : 64, GROUPS = HEAD / 8, SLICES = (HEAD + 15) / 16, COPIES = HEAD / VALUES_PER_COPY;
// An odd number of groups in a row keeps loads along it free of bank conflicts.
constexpr int PITCH = (GROUPS | 1) * 8;

// 16 rows as the left operand of `mma`: for each group of 8 columns, two values of row `lane / 4` and of the row 8 below.
typedef Pair Rows[GROUPS][2];
// The same rows as f32 accumulators.
typedef float Sums[GROUPS][4];
// 16 by 16 scores, as two groups.
typedef float Scores[2][4];

// scores = own tileᵀ
INLINE void multiply_transposed(Scores& scores, const u32 (&own)[GROUPS][2], const u16 (*tile)[PITCH]) {
    int lane = threadIdx.x % 32;
    u32 b[4];
    UNROLL for (int i = 0; i < 8; i++) scores[i / 4][i % 4] = 0;
    UNROLL for (int group = 0; group + 1 < GROUPS; group += 2) {
        // In this order each product's two registers are neighbours, as it needs them.
        LOAD_MATRICES_4("", b, &tile[lane / 16 * 8 + lane % 8][8 * (group + lane / 8 % 2)]);
        mma16(scores[0], own[group], own[group + 1], b[0], b[1]);
        mma16(scores[1], own[group], own[group + 1], b[2], b[3]);
    }
    if (GROUPS % 2) {
        LOAD_MATRICES_2("", b, &tile[lane % 16][HEAD - 8]);
        mma8(scores[0], own[GROUPS - 1], b[0]);
        mma8(scores[1], own[GROUPS - 1], b[1]);
    }
}

INLINE void multiply_transposed(Scores& scores, const float2 (&own)[GROUPS][2], const float (*tile)[PITCH]) {
    int lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < 8; i++) scores[i / 4][i % 4] = 0;
    UNROLL for (int group = 0; group < GROUPS; group++) UNROLL for (int half = 0; half < 2; half++)
        mma8(scores[half], own[group], *(const float2*)&tile[8 * half + lane / 4][8 * group + lane % 4 * 2]);
}

// sums += weights tile
INLINE void accumulate(Sums& sums, const Scores& weights, const u16 (*tile)[PITCH]) {
    int lane = threadIdx.x % 32;
    u32 a[2][2], b[4];
    UNROLL for (int i = 0; i < 4; i++) a[i / 2][i % 2] = pack(ELEMENT, weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
    UNROLL for (int group = 0; group + 1 < GROUPS; group += 2) {
        LOAD_MATRICES_4(".trans", b, &tile[lane % 16][8 * (group + lane / 16)]);
        mma16(sums[group], a[0], a[1], b[0], b[1]);
        mma16(sums[group + 1], a[0], a[1], b[2], b[3]);
    }
    if (GROUPS % 2) {
        LOAD_MATRICES_2(".trans", b, &tile[lane % 16][HEAD - 8]);
        mma16(sums[GROUPS - 1], a[0], a[1], b[0], b[1]);
    }
}

INLINE void accumulate(Sums& sums, const Scores& weights, const float (*tile)[PITCH]) {
    int lane = threadIdx.x % 32;
    UNROLL for (int half = 0; half < 2; half++) {
        const float2 a[2] = {{weights[half][0], weights[half][1]}, {weights[half][2], weights[half][3]}};
        const float* column = &tile[8 * half + lane % 4 * 2][lane / 4];
        UNROLL for (int group = 0; group < GROUPS; group++) mma8(sums[group], a, float2{column[8 * group], column[PITCH + 8 * group]});
    }
}

// Scores as the left operand of an asynchronous product, which must find them in their registers.
template <int COUNT> INLINE void round(u32 (&packed)[COUNT][2][2], const Scores* values) {
    UNROLL for (int i = 0; i < 4 * COUNT; i++) {
        const float* pair = values[i / 4][i / 2 % 2] + i % 2 * 2;
        packed[i / 4][i / 2 % 2][i % 2] = pack(ELEMENT, pair[0], pair[1]);
        asm volatile("" : "+r"(packed[i / 4][i / 2 % 2][i % 2])::"memory");
    }
}

// Four neighbouring lanes share a row.
INLINE float row_sum(float value) {
    value += __shfl_xor_sync(~0u, value, 1);
    return value + __shfl_xor_sync(~0u, value, 2);
}

INLINE float row_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(~0u, value, 1));
    return fmaxf(value, __shfl_xor_sync(~0u, value, 2));
}

// One step of a running softmax: turns `scores` into weights, and rescales what has been summed to the new maxima.
template <int TILES> INLINE void weigh(Scores (&scores)[TILES], Sums& sums, float (&maxima)[2], float (&totals)[2], float to_log2) {
    UNROLL for (int half = 0; half < 2; half++) {
        float max = -INFINITY;
        UNROLL for (int i = 0; i < 4 * TILES; i++) max = fmaxf(max, scores[i / 4][i / 2 % 2][2 * half + i % 2]);
        max = fmaxf(maxima[half], row_max(max) * to_log2);
        float rescale = fast_exp2(maxima[half] - max);
        maxima[half] = max, totals[half] *= rescale;
        UNROLL for (int i = 0; i < 2 * GROUPS; i++) sums[i / 2][2 * half + i % 2] *= rescale;
        UNROLL for (int i = 0; i < 4 * TILES; i++) {
            float& score = scores[i / 4][i / 2 % 2][2 * half + i % 2];
            score = fast_exp2(score * to_log2 - max);
            totals[half] += score;
        }
    }
}
