// A warp's 16 rows of attention, from loading to storing.
#pragma once
#include "tiles.cuh"

template <int VALUE> struct Constant { static constexpr int value = VALUE; };

// Which head and rows this warp has.
struct Place {
    int tokens, first_row, lane;
    i64 head, width, sequence, column;
    INLINE Place(i64 tokens, i64 heads, u32 head, int first_row)
        : tokens(tokens), first_row(first_row), lane(threadIdx.x % 32), head(head), width(heads * HEAD),
          sequence(head / (u32)heads), column(head % (u32)heads * HEAD) {}
    INLINE bool active() const { return first_row < tokens; }
    INLINE int padded() const { return (tokens + TILE - 1) / TILE * TILE; }
    INLINE int row(int half) const { return first_row + lane / 4 + 8 * half; }
    // This head's first row in a buffer whose rows have `parts` groups of all heads.
    INLINE Value* matrix(const Buffer& buffer, int parts, int part) const {
        return (Value*)buffer.data + (sequence * tokens * parts + part) * width + column;
    }
    // Each tile of a sequence leaves the sums of its gradient's rounded columns in a row of `partials`.
    INLINE float* partial_sums(const Buffer& partials, int part) const {
        return (float*)partials.data + (sequence * (padded() / TILE) * 3 + part) * width + column + (u32)first_row / TILE * 3 * width;
    }
};

// Rows past the end repeat the last one. What is computed from them is never stored.
INLINE void load_rows(Rows& rows, const Value* matrix, i64 pitch, const Place& place) {
    UNROLL for (int half = 0; half < 2; half++) {
        const Pair* row = (const Pair*)(matrix + min(place.row(half), place.tokens - 1) * pitch) + place.lane % 4;
        UNROLL for (int group = 0; group < GROUPS; group++) rows[group][half] = __ldg(row + 4 * group);
    }
}

INLINE void round_rows(u32 (&rows)[GROUPS][2], const Sums& sums, float2 factors) {
    UNROLL for (int group = 0; group < GROUPS; group++) {
        rows[group][0] = pack(ELEMENT, sums[group][0] * factors.x, sums[group][1] * factors.x);
        rows[group][1] = pack(ELEMENT, sums[group][2] * factors.y, sums[group][3] * factors.y);
    }
}

// A warp's own shared memory, through which its stores become 16 bytes wide.
typedef u16 Staging[TILE][PITCH];

INLINE void store_rows(u16* matrix, u32 pitch, const Sums& sums, float2 factors, Staging& tile, const Place& place) {
    u32 lane = place.lane;
    // Otherwise the addresses are computed ahead of the caller's loops, and crowd their registers.
    asm volatile("" : "+r"(lane));
    __syncwarp();
    u32 rows[GROUPS][2];
    round_rows(rows, sums, factors);
    UNROLL for (int half = 0; half < 2; half++) UNROLL for (int group = 0; group < GROUPS; group++)
        *(u32*)&tile[lane / 4 + 8 * half][8 * group + lane % 4 * 2] = rows[group][half];
    __syncwarp();
    UNROLL for (int half = 0; half < 2; half++) UNROLL for (int group = 0; group < GROUPS; group += 4) {
        if (group + lane % 4 >= GROUPS) continue;
        u32 column = 8 * (group + lane % 4);
        uint4 piece = *(const uint4*)&tile[lane / 4 + 8 * half][column];
        if (place.row(half) < place.tokens) *(uint4*)(matrix + (i64)place.row(half) * pitch + column) = piece;
    }
}

// In f32, four lanes fill a sector as they are.
INLINE void store_rows(float* matrix, u32 pitch, const Sums& sums, float2 factors, Staging&, const Place& place) {
    UNROLL for (int half = 0; half < 2; half++) {
        if (place.row(half) >= place.tokens) continue;
        float factor = half ? factors.y : factors.x;
        float2* row = (float2*)(matrix + (i64)place.row(half) * pitch) + place.lane % 4;
        UNROLL for (int group = 0; group < GROUPS; group++) row[4 * group] = {sums[group][2 * half] * factor, sums[group][2 * half + 1] * factor};
    }
}

// Where this lane points `ldmatrix` and `stmatrix` for 16 columns: to the top squares, then the bottom ones. An odd last group counts twice.
INLINE u16* squares_of(Staging& tile, int slice, const Place& place) {
    const u32 lane = place.lane;
    return &tile[lane / 16 * 8 + lane % 8][8 * (2 * slice + (2 * slice + 1 < GROUPS ? lane / 8 % 2 : 0))];
}

// Stores the column sums of the rows in `tile` that are inside the sequence. One product gives them all, a slice in each of its columns.
INLINE void store_column_sums(float* column_sums, Staging& tile, const Place& place) {
    u32 inside[2];
    UNROLL for (int half = 0; half < 2; half++) {
        const int row = place.first_row + 8 * half + place.lane % 4 * 2;
        inside[half] = pack(ELEMENT, row < place.tokens, row + 1 < place.tokens);
    }
    float totals[4] = {};
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
        u32 columns[4];
        LOAD_MATRICES_4(".trans", columns, squares_of(tile, slice, place));
        const bool is_own = place.lane / 4 == slice;
        mma16(totals, {columns[0], columns[1]}, {columns[2], columns[3]}, is_own ? inside[0] : 0, is_own ? inside[1] : 0);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        const int column = 16 * (place.lane % 4 * 2 + i % 2) + i / 2 * 8 + place.lane / 4;
        if (column < HEAD) column_sums[column] = totals[i];
    }
}

// Stores one of the three parts of the gradient, and the column sums of what was stored.
INLINE void store_gradient(const Buffer& result, const Buffer& partials, int part, const Sums& sums, float factor, Staging& staging, const Place& place) {
    store_rows(place.matrix(result, 3, part), 3 * place.width, sums, {factor, factor}, staging, place);
    float* column_sums = place.partial_sums(partials, part);
    if constexpr (TF32) {
        UNROLL for (int group = 0; group < GROUPS; group++) UNROLL for (int column = 0; column < 2; column++) {
            float total = 0;
            UNROLL for (int half = 0; half < 2; half++) total += place.row(half) < place.tokens ? sums[group][2 * half + column] * factor : 0;
            UNROLL for (int distance = 4; distance < 32; distance *= 2) total += __shfl_xor_sync(~0u, total, distance);
            if (place.lane < 4) column_sums[8 * group + 2 * place.lane + column] = total;
        }
    } else {
        store_column_sums(column_sums, staging, place);
    }
}

INLINE void mask_past_the_end(Scores& scores, int first_token, const Place& place) {
    UNROLL for (int i = 0; i < 8; i++)
        if (first_token + i / 4 * 8 + place.lane % 4 * 2 + i % 2 >= place.tokens) scores[i / 4][i % 4] = -INFINITY;
}

// A softmax over scores that arrive a few tiles at a time, and the values that it has weighted so far.
struct Softmax {
    Sums context = {};
    float maxima[2] = {-INFINITY, -INFINITY}, totals[2] = {};

    // Turns `scores` into weights, which the caller then adds to `context`.
    template <int TILES> INLINE void weigh(Scores (&scores)[TILES], float to_log2) {
        ::weigh(scores, context, maxima, totals, to_log2);
    }

    // Stores the log of each row's denominator, and returns the factors that normalise `context`.
    INLINE float2 finish(const Buffer& log_sums, const Place& place) {
        UNROLL for (int half = 0; half < 2; half++) totals[half] = row_sum(totals[half]);
        int half = place.lane % 2;
        float log_sum = (half ? maxima[1] + __log2f(totals[1]) : maxima[0] + __log2f(totals[0])) * (1 / LOG2_E);
        if (place.lane % 4 < 2 && place.row(half) < place.tokens) ((float*)log_sums.data)[place.head * place.tokens + place.row(half)] = log_sum;
        return {fast_inverse(totals[0]), fast_inverse(totals[1])};
    }
};

INLINE void load_log_sums(float (&own)[2], const Buffer& log_sums, const Place& place) {
    UNROLL for (int half = 0; half < 2; half++)
        own[half] = __ldg((const float*)log_sums.data + place.head * place.tokens + min(place.row(half), place.tokens - 1));
}

// What the gradient of 16 queries is made from.
struct QueryRows {
    Rows queries, grads, context;
    float log_sums[2];

    template <typename Load>
    INLINE void load(Load load_rows, const Buffer& qkv, const Buffer& output, const Buffer& all_log_sums, const Buffer& gradient, const Place& place) {
        load_rows(queries, place.matrix(qkv, 3, 0), 3 * place.width, place);
        load_rows(grads, place.matrix(gradient, 1, 0), place.width, place);
        load_rows(context, place.matrix(output, 1, 0), place.width, place);
        load_log_sums(log_sums, all_log_sums, place);
    }
};

// Two terms of each query: its log sum in base 2, and its output dotted with its gradient. They also go to
// `row_terms`, for the keys' and values' kernel.
INLINE void leave_terms(
    float2 (&terms)[2], const Pair (*grads)[2], const Pair (*context)[2], const float (&log_sums)[2], const Buffer& row_terms, const Place& place) {
    UNROLL for (int half = 0; half < 2; half++) {
        float mean = 0;
        UNROLL for (int group = 0; group < GROUPS; group++) {
            float2 a = values_of(grads[group][half]), b = values_of(context[group][half]);
            mean += a.x * b.x + a.y * b.y;
        }
        // An infinite log sum gives the rows past the end no weight.
        int row = place.row(half);
        terms[half] = {row < place.tokens ? log_sums[half] * LOG2_E : INFINITY, row_sum(mean)};
        if (place.lane % 4 == 0 && row < place.padded()) ((float2*)row_terms.data)[place.head * place.padded() + row] = terms[half];
    }
}

// Turns `scores` into weights, and the gradients of the weights into those of the scores, where a row is a query.
INLINE void differentiate_rows(Scores& scores, Scores& grads, const float2 (&terms)[2], float to_log2) {
    UNROLL for (int i = 0; i < 8; i++) {
        float2 term = terms[i % 4 / 2];
        scores[i / 4][i % 4] = fast_exp2(scores[i / 4][i % 4] * to_log2 - term.x);
        grads[i / 4][i % 4] = scores[i / 4][i % 4] * (grads[i / 4][i % 4] - term.y);
    }
}

// The same where a column is a query.
INLINE void differentiate_columns(Scores& scores, Scores& grads, const float2* terms, float to_log2) {
    UNROLL for (int group = 0; group < 2; group++) {
        float4 pair = *(const float4*)&terms[8 * group + threadIdx.x % 4 * 2];
        UNROLL for (int i = 0; i < 4; i++) {
            scores[group][i] = fast_exp2(scores[group][i] * to_log2 - (i % 2 ? pair.z : pair.x));
            grads[group][i] = scores[group][i] * (grads[group][i] - (i % 2 ? pair.w : pair.y));
        }
    }
}
