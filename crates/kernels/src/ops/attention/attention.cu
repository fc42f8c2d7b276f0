// Attention on `mma.sync`, which every GPU since Ampere has. It needs at most 70 KB of shared memory.
//
// All three kernels work alike. A warp keeps 16 rows of one head in registers, and the rows of two other matrices
// stream past it through shared memory. Tiles are 16 rows by 8 columns, so 257 tokens cost 272 and a head of 72 needs
// no padding.
// variant: ELEMENT=BF16 HEAD=72 WARPS=6 CAUSAL=0 PADDING=0
// variant: ELEMENT=BF16 HEAD=64 WARPS=6 CAUSAL=0 PADDING=0
// variant: ELEMENT=F16 HEAD=32 WARPS=7 CAUSAL=0 PADDING=0
// variant: ELEMENT=BF16 HEAD=128 WARPS=8 CAUSAL=0 PADDING=0
// variant: ELEMENT=F16 HEAD=8 WARPS=2 CAUSAL=0 PADDING=0
// variant: ELEMENT=BF16 HEAD=64 WARPS=6 CAUSAL=1 PADDING=1
// variant: ELEMENT=F16 HEAD=32 WARPS=2 CAUSAL=1 PADDING=0
// variant: ELEMENT=F32 HEAD=72 WARPS=6 CAUSAL=0 PADDING=0
#include "warp.cuh"

constexpr int THREADS = 32 * WARPS;
// What a warp's 16 rows of an operand take in each thread.
constexpr int ROW_REGISTERS = sizeof(Rows) / 4;

constexpr int blocks_with(int registers) { return 65536 / (THREADS * registers) > 1 ? 65536 / (THREADS * registers) : 1; }

struct Stage {
    Value first[CHUNK][PITCH], second[CHUNK][PITCH];
    float2 row_terms[CHUNK];
};

extern __shared__ __align__(16) Stage stages[];

INLINE Staging& own_staging() { return ((Staging*)stages)[threadIdx.x / 32]; }

INLINE Place own_place(i64 tokens, i64 heads) {
    u32 parts = ((u32)tokens + TILE * WARPS - 1) / (TILE * WARPS);
    return Place(tokens, heads, blockIdx.x / parts, (blockIdx.x % parts * WARPS + threadIdx.x / 32) * TILE);
}

// Stands for the largest score of a query that has seen no key yet. Unlike minus infinity, it can be taken off itself.
constexpr float NO_SCORE = -1e38f;

enum Ownership { OWNS_QUERIES, OWNS_KEYS };

// Sets a tile's masked scores to minus infinity. Its rows are the warp's own tokens, and its columns start at `first_token`.
template <Ownership OWNS> INLINE void hide_masked(Scores& scores, int first_token, const Buffer& padding, const Place& place) {
    if (!CAUSAL && !PADDING) return;
    const float* kept = (const float*)padding.data + place.sequence * place.tokens;
    UNROLL for (int group = 0; group < 2; group++) UNROLL for (int half = 0; half < 2; half++) UNROLL for (int pair = 0; pair < 2; pair++) {
        int own = place.row(half), other = first_token + 8 * group + place.lane % 4 * 2 + pair;
        int query = OWNS == OWNS_QUERIES ? own : other, key = OWNS == OWNS_QUERIES ? other : own;
        if ((CAUSAL && key > query) || (PADDING && __ldg(kept + min(key, place.tokens - 1)) == 0)) scores[group][2 * half + pair] = -INFINITY;
    }
}

// Two matrices, and optionally two numbers for each of their rows, passing through two stages of shared memory.
struct Stream {
    const Value *first, *second;
    u32 first_pitch, second_pitch;
    const float2* row_terms;
    int tokens;

    // Rows past the end repeat the last one, up to the end of their tile.
    INLINE void fetch(int start) const {
        Stage& stage = stages[start / CHUNK % 2];
        int rows = min(CHUNK, (tokens - start + TILE - 1) / TILE * TILE);
        // A thread keeps its column, which saves most of the arithmetic.
        constexpr int ROWS_AT_ONCE = THREADS / COPIES;
        const u32 top = threadIdx.x / COPIES, column = threadIdx.x % COPIES * VALUES_PER_COPY;
        UNROLL for (int below = 0; below < CHUNK; below += ROWS_AT_ONCE) {
            const int row = top + below;
            if (top >= ROWS_AT_ONCE || row >= rows) break;
            const u32 token = min(start + row, tokens - 1);
            copy_async(&stage.first[row][column], first + column + (u64)token * first_pitch, true);
            copy_async(&stage.second[row][column], second + column + (u64)token * second_pitch, true);
        }
        if (row_terms && 2 * threadIdx.x < rows) copy_async(&stage.row_terms[2 * threadIdx.x], row_terms + start + 2 * threadIdx.x, true);
    }

    // After `fetch(0)`: calls `step(stage, row, token, Constant<true>)` for each whole chunk, and with `Constant<false>` for
    // each tile of the rest. Afterwards the stages are free for staging results.
    template <typename Step> INLINE void run(bool active, Step step) const {
        for (int start = 0; start < tokens; start += CHUNK) {
            asm volatile("cp.async.wait_all;" ::: "memory");
            __syncthreads();
            if (start + CHUNK < tokens) fetch(start + CHUNK);
            const Stage& stage = stages[start / CHUNK % 2];
            if (!active) continue;
            if (start + CHUNK <= tokens) step(stage, 0, start, Constant<true>());
            else for (int row = 0; start + row < tokens; row += TILE) step(stage, row, start + row, Constant<false>());
        }
        __syncthreads();
    }
};

KERNEL void __launch_bounds__(THREADS, blocks_with(72 + 4 * GROUPS + ROW_REGISTERS))
    attention(Buffer qkv, Buffer output, Buffer log_sums, i64 tokens, i64 heads, float scale,
    Buffer padding) {
    Place place = own_place(tokens, heads);
    u32 pitch = 3 * place.width;
    Stream stream = {place.matrix(qkv, 3, 1), place.matrix(qkv, 3, 2), pitch, pitch, nullptr, place.tokens};
    stream.fetch(0);
    Rows queries;
    load_rows(queries, place.matrix(qkv, 3, 0), pitch, place);

    Softmax softmax;
    if (PADDING) softmax.maxima[0] = softmax.maxima[1] = NO_SCORE;
    stream.run(place.active(), [&](const Stage& stage, int row, int token, auto whole) {
        if (CAUSAL && token >= place.first_row + TILE) return;
        constexpr int TILES = whole.value ? CHUNK / TILE : 1;
        Scores scores[TILES];
        UNROLL for (int t = 0; t < TILES; t++) multiply_transposed(scores[t], queries, stage.first + row + t * TILE);
        if (!whole.value) mask_past_the_end(scores[0], token, place);
        UNROLL for (int t = 0; t < TILES; t++) hide_masked<OWNS_QUERIES>(scores[t], token + t * TILE, padding, place);
        softmax.weigh(scores, scale * LOG2_E);
        UNROLL for (int t = 0; t < TILES; t++) accumulate(softmax.context, scores[t], stage.second + row + t * TILE);
    });
    // A query that saw no key gets a denominator of 1, of which each of its four lanes holds a quarter.
    if (PADDING) UNROLL for (int half = 0; half < 2; half++) {
        if (softmax.maxima[half] == NO_SCORE) softmax.maxima[half] = 0, softmax.totals[half] = 0.25f;
    }
    if (place.active()) store_rows(place.matrix(output, 1, 0), place.width, softmax.context, softmax.finish(log_sums, place), own_staging(), place);
}

KERNEL void __launch_bounds__(THREADS, blocks_with(64 + 4 * GROUPS + 2 * ROW_REGISTERS)) attention_query_gradient(
    Buffer qkv, Buffer output, Buffer log_sums, Buffer gradient, Buffer row_terms, Buffer result, Buffer partials, i64 tokens, i64 heads, float scale,
    Buffer padding) {
    Place place = own_place(tokens, heads);
    u32 pitch = 3 * place.width;
    Stream stream = {place.matrix(qkv, 3, 1), place.matrix(qkv, 3, 2), pitch, pitch, nullptr, place.tokens};
    stream.fetch(0);
    QueryRows own;
    own.load(load_rows, qkv, output, log_sums, gradient, place);
    float2 terms[2];
    leave_terms(terms, own.grads, own.context, own.log_sums, row_terms, place);

    Sums sums = {};
    float to_log2 = scale * LOG2_E;
    stream.run(place.active(), [&](const Stage& stage, int first, int token, auto whole) {
        if (CAUSAL && token >= place.first_row + TILE) return;
        UNROLL for (int t = 0; t < (whole.value ? CHUNK / TILE : 1); t++) {
            Scores scores, score_grads;
            multiply_transposed(scores, own.queries, stage.first + first + t * TILE);
            multiply_transposed(score_grads, own.grads, stage.second + first + t * TILE);
            if (!whole.value) mask_past_the_end(scores, token, place);
            hide_masked<OWNS_QUERIES>(scores, token + t * TILE, padding, place);
            differentiate_rows(scores, score_grads, terms, to_log2);
            accumulate(sums, score_grads, stage.first + first + t * TILE);
        }
    });
    if (place.active()) store_gradient(result, partials, 0, sums, scale, own_staging(), place);
}

// The warp owns keys and values, so its scores are transposed: a column is a query.
KERNEL void __launch_bounds__(THREADS, blocks_with(96 + 4 * GROUPS + 2 * ROW_REGISTERS))
    attention_key_value_gradient(Buffer qkv, Buffer gradient, Buffer row_terms, Buffer result, Buffer partials, i64 tokens, i64 heads, float scale,
    Buffer padding) {
    Place place = own_place(tokens, heads);
    u32 pitch = 3 * place.width;
    const float2* own_terms = (const float2*)row_terms.data + place.head * place.padded();
    Stream stream = {place.matrix(qkv, 3, 0), place.matrix(gradient, 1, 0), pitch, (u32)place.width, own_terms, place.tokens};
    stream.fetch(0);
    Rows keys, values;
    load_rows(keys, place.matrix(qkv, 3, 1), pitch, place);
    load_rows(values, place.matrix(qkv, 3, 2), pitch, place);

    Sums key_sums = {}, value_sums = {};
    float to_log2 = scale * LOG2_E;
    stream.run(place.active(), [&](const Stage& stage, int first, int token, auto whole) {
        if (CAUSAL && token + CHUNK <= place.first_row) return;
        UNROLL for (int t = 0; t < (whole.value ? CHUNK / TILE : 1); t++) {
            int row = first + t * TILE;
            Scores weights, score_grads;
            multiply_transposed(weights, keys, stage.first + row);
            multiply_transposed(score_grads, values, stage.second + row);
            hide_masked<OWNS_KEYS>(weights, token + t * TILE, padding, place);
            differentiate_columns(weights, score_grads, stage.row_terms + row, to_log2);
            accumulate(value_sums, weights, stage.second + row);
            accumulate(key_sums, score_grads, stage.first + row);
        }
    });
    if (!place.active()) return;
    store_gradient(result, partials, 1, key_sums, scale, own_staging(), place);
    store_gradient(result, partials, 2, value_sums, 1, own_staging(), place);
}
