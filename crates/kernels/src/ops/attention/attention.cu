// Attention on `mma.sync`, which every GPU since Ampere has. It needs at most 70 KB of shared memory.
//
// All three kernels work alike. A warp keeps 16 rows of one head in registers, and the rows of two other matrices
// stream past it through shared memory. Tiles are 16 rows by 8 columns, so 257 tokens cost 272 and a head of 72 needs
// no padding.
// variant: ELEMENT=BF16 HEAD=72 WARPS=6
// variant: ELEMENT=BF16 HEAD=64 WARPS=6
// variant: ELEMENT=F16 HEAD=32 WARPS=7
// variant: ELEMENT=BF16 HEAD=128 WARPS=8
// variant: ELEMENT=F16 HEAD=8 WARPS=2
#include "tiles.cuh"

constexpr int THREADS = 32 * WARPS;

constexpr int blocks_with(int registers) { return 65536 / (THREADS * registers) > 1 ? 65536 / (THREADS * registers) : 1; }

struct Stage {
    u16 first[CHUNK][PITCH], second[CHUNK][PITCH];
    float2 row_terms[CHUNK];
};

extern __shared__ __align__(16) Stage stages[];

template <bool VALUE> struct Flag { static constexpr bool value = VALUE; };

// Which head and rows this warp has.
struct Place {
    int tokens, first_row, lane;
    i64 head, width, row_offset, column;
    INLINE Place(i64 tokens, i64 heads) : tokens(tokens), lane(threadIdx.x % 32), width(heads * HEAD) {
        u32 parts = ((u32)tokens + TILE * WARPS - 1) / (TILE * WARPS), index = blockIdx.x / parts;
        first_row = (blockIdx.x % parts * WARPS + threadIdx.x / 32) * TILE;
        head = index, row_offset = index / (u32)heads * tokens, column = index % (u32)heads * HEAD;
    }
    INLINE bool active() const { return first_row < tokens; }
    INLINE int row(int half) const { return first_row + lane / 4 + 8 * half; }
    // This head's first row in a buffer whose rows have `parts` groups of all heads.
    INLINE u16* matrix(const Buffer& buffer, int parts, int part) const { return (u16*)buffer.data + (row_offset * parts + part) * width + column; }
};

// Rows past the end repeat the last one. What is computed from them is never stored.
INLINE void load_rows(Rows& rows, const u16* matrix, i64 pitch, const Place& place) {
    UNROLL for (int half = 0; half < 2; half++) {
        const u32* row = (const u32*)(matrix + min(place.row(half), place.tokens - 1) * pitch) + place.lane % 4;
        UNROLL for (int group = 0; group < GROUPS; group++) rows[group][half] = __ldg(row + 4 * group);
    }
}

// Goes through shared memory, which no warp may still be reading, so that the stores are 16 bytes wide.
INLINE void store_rows(u16* matrix, i64 pitch, const Sums& sums, float2 factors, const Place& place) {
    u16(*tile)[PITCH] = (u16(*)[PITCH])stages + threadIdx.x / 32 * TILE;
    __syncwarp();
    UNROLL for (int group = 0; group < GROUPS; group++) {
        int row = place.lane / 4, column = 8 * group + place.lane % 4 * 2;
        *(u32*)&tile[row][column] = pack(ELEMENT, sums[group][0] * factors.x, sums[group][1] * factors.x);
        *(u32*)&tile[row + 8][column] = pack(ELEMENT, sums[group][2] * factors.y, sums[group][3] * factors.y);
    }
    __syncwarp();
    UNROLL for (int first = 0; first < TILE * GROUPS; first += 32) {
        int index = first + place.lane, row = index / GROUPS, column = index % GROUPS * 8;
        if (row < TILE && place.first_row + row < place.tokens)
            *(uint4*)(matrix + (place.first_row + row) * pitch + column) = *(const uint4*)&tile[row][column];
    }
}

// Two matrices, and optionally two numbers for each of their rows, passing through two stages of shared memory.
struct Stream {
    const u16 *first, *second;
    i64 first_pitch, second_pitch;
    const float2* row_terms;
    int tokens;

    // Rows past the end are zero, up to the end of their tile.
    INLINE void fetch(int start) const {
        Stage& stage = stages[start / CHUNK % 2];
        int rows = min(CHUNK, (tokens - start + TILE - 1) / TILE * TILE);
        for (int index = threadIdx.x; index < rows * GROUPS; index += THREADS) {
            int row = index / GROUPS, column = index % GROUPS * 8, token = min(start + row, tokens - 1);
            copy_async(&stage.first[row][column], first + token * first_pitch + column, start + row < tokens);
            copy_async(&stage.second[row][column], second + token * second_pitch + column, start + row < tokens);
        }
        if (row_terms && 2 * threadIdx.x < rows) copy_async(&stage.row_terms[2 * threadIdx.x], row_terms + start + 2 * threadIdx.x, true);
    }

    // After `fetch(0)`: calls `step(stage, row, token, Flag<true>)` for each whole chunk, and with `Flag<false>` for
    // each tile of the rest.
    template <typename Step> INLINE void run(bool active, Step step) const {
        for (int start = 0; start < tokens; start += CHUNK) {
            asm volatile("cp.async.wait_all;" ::: "memory");
            __syncthreads();
            if (start + CHUNK < tokens) fetch(start + CHUNK);
            const Stage& stage = stages[start / CHUNK % 2];
            if (!active) continue;
            if (start + CHUNK <= tokens) step(stage, 0, start, Flag<true>());
            else for (int row = 0; start + row < tokens; row += TILE) step(stage, row, start + row, Flag<false>());
        }
        __syncthreads();
    }
};

INLINE void mask_past_the_end(Scores& scores, int first_token, const Place& place) {
    UNROLL for (int i = 0; i < 8; i++)
        if (first_token + i / 4 * 8 + place.lane % 4 * 2 + i % 2 >= place.tokens) scores[i / 4][i % 4] = -INFINITY;
}

KERNEL void __launch_bounds__(THREADS, blocks_with(72 + 6 * GROUPS))
    attention(Buffer qkv, Buffer output, Buffer log_sums, i64 tokens, i64 heads, float scale) {
    Place place(tokens, heads);
    i64 pitch = 3 * place.width;
    Stream stream = {place.matrix(qkv, 3, 1), place.matrix(qkv, 3, 2), pitch, pitch, nullptr, place.tokens};
    stream.fetch(0);
    Rows queries;
    load_rows(queries, place.matrix(qkv, 3, 0), pitch, place);

    Sums mixed = {};
    float to_log2 = scale * LOG2_E, maxima[2] = {-INFINITY, -INFINITY}, totals[2] = {};
    stream.run(place.active(), [&](const Stage& stage, int row, int token, auto whole) {
        constexpr int TILES = whole.value ? CHUNK / TILE : 1;
        Scores scores[TILES];
        UNROLL for (int t = 0; t < TILES; t++) multiply_transposed(scores[t], queries, stage.first + row + t * TILE);
        if (!whole.value) mask_past_the_end(scores[0], token, place);
        weigh(scores, mixed, maxima, totals, to_log2);
        UNROLL for (int t = 0; t < TILES; t++) accumulate(mixed, scores[t], stage.second + row + t * TILE);
    });

    if (!place.active()) return;
    UNROLL for (int half = 0; half < 2; half++) {
        totals[half] = row_sum(totals[half]);
        if (place.lane % 4 == 0 && place.row(half) < tokens)
            ((float*)log_sums.data)[place.head * tokens + place.row(half)] = (maxima[half] + log2f(totals[half])) / LOG2_E;
    }
    store_rows(place.matrix(output, 1, 0), place.width, mixed, {1 / totals[0], 1 / totals[1]}, place);
}

// Also leaves `row_terms` for the next kernel: each query's log sum in base 2, and its output dotted with its gradient.
KERNEL void __launch_bounds__(THREADS, blocks_with(64 + 8 * GROUPS)) attention_query_gradient(
    Buffer qkv, Buffer output, Buffer log_sums, Buffer gradient, Buffer row_terms, Buffer result, i64 tokens, i64 heads, float scale) {
    Place place(tokens, heads);
    i64 pitch = 3 * place.width, padded = (tokens + TILE - 1) / TILE * TILE;
    Stream stream = {place.matrix(qkv, 3, 1), place.matrix(qkv, 3, 2), pitch, pitch, nullptr, place.tokens};
    stream.fetch(0);
    Rows queries, slopes, mixed;
    load_rows(queries, place.matrix(qkv, 3, 0), pitch, place);
    load_rows(slopes, place.matrix(gradient, 1, 0), place.width, place);
    load_rows(mixed, place.matrix(output, 1, 0), place.width, place);

    float2 terms[2];
    UNROLL for (int half = 0; half < 2; half++) {
        float mean = 0;
        UNROLL for (int group = 0; group < GROUPS; group++) {
            float2 a = unpack(ELEMENT, slopes[group][half]), b = unpack(ELEMENT, mixed[group][half]);
            mean += a.x * b.x + a.y * b.y;
        }
        // An infinite log sum gives the rows past the end no weight.
        int row = place.row(half);
        terms[half] = {row < tokens ? ((const float*)log_sums.data)[place.head * tokens + row] * LOG2_E : INFINITY, row_sum(mean)};
        if (place.lane % 4 == 0 && row < padded) ((float2*)row_terms.data)[place.head * padded + row] = terms[half];
    }

    Sums sums = {};
    float to_log2 = scale * LOG2_E;
    stream.run(place.active(), [&](const Stage& stage, int first, int token, auto whole) {
        UNROLL for (int t = 0; t < (whole.value ? CHUNK / TILE : 1); t++) {
            Scores scores, score_slopes;
            multiply_transposed(scores, queries, stage.first + first + t * TILE);
            multiply_transposed(score_slopes, slopes, stage.second + first + t * TILE);
            if (!whole.value) mask_past_the_end(scores, token, place);
            UNROLL for (int i = 0; i < 8; i++) {
                float2 term = terms[i % 4 / 2];
                score_slopes[i / 4][i % 4] = fast_exp2(scores[i / 4][i % 4] * to_log2 - term.x) * (score_slopes[i / 4][i % 4] - term.y);
            }
            accumulate(sums, score_slopes, stage.first + first + t * TILE);
        }
    });
    if (place.active()) store_rows(place.matrix(result, 3, 0), pitch, sums, {scale, scale}, place);
}

// The warp owns keys and values, so its scores are transposed: a column is a query.
KERNEL void __launch_bounds__(THREADS, blocks_with(96 + 8 * GROUPS))
    attention_key_value_gradient(Buffer qkv, Buffer gradient, Buffer row_terms, Buffer result, i64 tokens, i64 heads, float scale) {
    Place place(tokens, heads);
    i64 pitch = 3 * place.width, padded = (tokens + TILE - 1) / TILE * TILE;
    const float2* own_terms = (const float2*)row_terms.data + place.head * padded;
    Stream stream = {place.matrix(qkv, 3, 0), place.matrix(gradient, 1, 0), pitch, place.width, own_terms, place.tokens};
    stream.fetch(0);
    Rows keys, values;
    load_rows(keys, place.matrix(qkv, 3, 1), pitch, place);
    load_rows(values, place.matrix(qkv, 3, 2), pitch, place);

    Sums key_sums = {}, value_sums = {};
    float to_log2 = scale * LOG2_E;
    stream.run(place.active(), [&](const Stage& stage, int first, int, auto whole) {
        UNROLL for (int t = 0; t < (whole.value ? CHUNK / TILE : 1); t++) {
            int row = first + t * TILE;
            Scores weights, score_slopes;
            multiply_transposed(weights, keys, stage.first + row);
            multiply_transposed(score_slopes, values, stage.second + row);
            UNROLL for (int group = 0; group < 2; group++) {
                float4 terms = *(const float4*)&stage.row_terms[row + 8 * group + place.lane % 4 * 2];
                UNROLL for (int i = 0; i < 4; i++) {
                    weights[group][i] = fast_exp2(weights[group][i] * to_log2 - (i % 2 ? terms.z : terms.x));
                    score_slopes[group][i] = weights[group][i] * (score_slopes[group][i] - (i % 2 ? terms.w : terms.y));
                }
            }
            accumulate(value_sums, weights, stage.second + row);
            accumulate(key_sums, score_slopes, stage.first + row);
        }
    });
    if (!place.active()) return;
    store_rows(place.matrix(result, 3, 1), pitch, key_sums, {scale, scale}, place);
    store_rows(place.matrix(result, 3, 2), pitch, value_sums, {1, 1}, place);
}
