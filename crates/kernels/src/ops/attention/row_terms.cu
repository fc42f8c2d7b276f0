// What one_pass.cu needs of each query: its two terms, and with `LAST_KEYS` the gradients of its scores with the last tile.
//
// A class token makes 257 keys, and a block of its own for the last would double that kernel's time. So such a tile's keys
// and values get their gradients here. A block takes a head, and its warps take the tiles of queries in turn.
// variant: ELEMENT=BF16 HEAD=72 LAST_KEYS=1
// variant: ELEMENT=F16 HEAD=32 LAST_KEYS=0
#include "fragment.cuh"

// As in launch.rs.
constexpr int WARPS = 6;

// scores = own otherᵀ
INLINE void multiply_transposed(Scores& scores, const Rows& own, const u32 (&other)[GROUPS][2][32]) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int half = 0; half < 2; half++) {
        UNROLL for (int i = 0; i < 4; i++) scores[half][i] = 0;
        UNROLL for (int group = 0; group + 1 < GROUPS; group += 2) mma16(scores[half], own[group], own[group + 1], other[group][half][lane], other[group + 1][half][lane]);
        if (GROUPS % 2) mma8(scores[half], own[GROUPS - 1], other[GROUPS - 1][half][lane]);
    }
}

// sums += weightsᵀ rows
INLINE void accumulate_transposed(Sums& sums, const u32 (&weights)[2][2], const Rows& rows) {
    const u32 low[2] = {transposed(weights[0][0]), transposed(weights[1][0])}, high[2] = {transposed(weights[0][1]), transposed(weights[1][1])};
    UNROLL for (int group = 0; group < GROUPS; group++) mma16(sums[group], low, high, transposed(rows[group][0]), transposed(rows[group][1]));
}

// Two lanes take the ends of each row.
INLINE void prefetch_next_tile(const u16* matrix, i64 pitch, const Place& place) {
    const int row = place.first_row + WARPS * TILE + place.lane / 2;
    if (row < place.tokens) prefetch(matrix + row * pitch + place.lane % 2 * (HEAD - 1));
}

// Adds up the warps' sums for one part of the gradient, which the warp of that number stores.
INLINE void store_total(const Buffer& result, const Buffer& partials, int part, const Sums& sums, float factor, const Place& last) {
    __shared__ float warp_sums[WARPS][4 * GROUPS][32];
    const int warp = threadIdx.x / 32;
    __syncthreads();
    UNROLL for (int i = 0; i < 4 * GROUPS; i++) warp_sums[warp][i][last.lane] = sums[i / 4][i % 4];
    __syncthreads();
    if (warp != part) return;
    Sums totals = {};
    UNROLL for (int other = 0; other < WARPS; other++) UNROLL for (int i = 0; i < 4 * GROUPS; i++) totals[i / 4][i % 4] += warp_sums[other][i][last.lane];
    store_shuffled_gradient(result, partials, part, totals, factor, last);
}

KERNEL void __launch_bounds__(32 * WARPS, 2) attention_row_terms(
    Buffer qkv, Buffer output, Buffer log_sums, Buffer gradient, Buffer row_terms, Buffer last_grads, Buffer result, Buffer partials, i64 tokens, i64 heads, float scale) {
    // The keys and then the values, as the lanes hold them.
    __shared__ u32 last_rows[2][GROUPS][2][32];
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const Place last(tokens, heads, blockIdx.x, ((int)tokens - 1) / TILE * TILE);
    if (LAST_KEYS && warp < 2) {
        Rows rows;
        load_shuffled(rows, last.matrix(qkv, 3, 1 + warp), 3 * last.width, last);
        UNROLL for (int i = 0; i < 2 * GROUPS; i++) last_rows[warp][i / 2][i % 2][lane] = rows[i / 2][i % 2];
    }
    __syncthreads();

    Sums key_sums = {}, value_sums = {};
    for (Place place(tokens, heads, blockIdx.x, warp * TILE); place.active(); place.first_row += WARPS * TILE) {
        QueryRows own;
        if (LAST_KEYS) load_shuffled(own.queries, place.matrix(qkv, 3, 0), 3 * place.width, place);
        load_shuffled(own.grads, place.matrix(gradient, 1, 0), place.width, place);
        load_shuffled(own.context, place.matrix(output, 1, 0), place.width, place);
        load_log_sums(own.log_sums, log_sums, place);
        prefetch_next_tile(place.matrix(gradient, 1, 0), place.width, place);
        prefetch_next_tile(place.matrix(output, 1, 0), place.width, place);
        if (LAST_KEYS) prefetch_next_tile(place.matrix(qkv, 3, 0), 3 * place.width, place);
        float2 terms[2];
        leave_terms(terms, own.grads, own.context, own.log_sums, row_terms, place);
        if (!LAST_KEYS) continue;

        Scores weights, grads;
        multiply_transposed(weights, own.queries, last_rows[0]);
        multiply_transposed(grads, own.grads, last_rows[1]);
        mask_past_the_end(weights, last.first_row, place);
        differentiate_rows(weights, grads, terms, scale * LOG2_E);
        u32 rounded_weights[1][2][2], rounded_grads[1][2][2];
        round(rounded_weights, &weights), round(rounded_grads, &grads);
        ((uint4*)last_grads.data)[(place.head * place.padded() + place.first_row) / TILE * 32 + lane] = (const uint4&)rounded_grads;
        accumulate_transposed(key_sums, rounded_grads[0], own.queries);
        accumulate_transposed(value_sums, rounded_weights[0], own.grads);
    }
    if (LAST_KEYS) {
        store_total(result, partials, 1, key_sums, scale, last);
        store_total(result, partials, 2, value_sums, 1, last);
    }
}
