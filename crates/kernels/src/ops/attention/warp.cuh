// A warp's 16 rows of unmasked attention, from loading to storing.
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
    INLINE int row(int half) const { return first_row + lane / 4 + 8 * half; }
    // This head's first row in a buffer whose rows have `parts` groups of all heads.
    INLINE u16* matrix(const Buffer& buffer, int parts, int part) const {
        return (u16*)buffer.data + (sequence * tokens * parts + part) * width + column;
    }
};

// Rows past the end repeat the last one. What is computed from them is never stored.
INLINE void load_rows(Rows& rows, const u16* matrix, i64 pitch, const Place& place) {
    UNROLL for (int half = 0; half < 2; half++) {
        const u32* row = (const u32*)(matrix + min(place.row(half), place.tokens - 1) * pitch) + place.lane % 4;
        UNROLL for (int group = 0; group < GROUPS; group++) rows[group][half] = __ldg(row + 4 * group);
    }
}

// Goes through this warp's tile of `staging`, so that the stores are 16 bytes wide. Rows past the end are zero there.
INLINE void store_rows(u16* matrix, i64 pitch, const Sums& sums, float2 factors, void* staging, Place place) {
    // Otherwise the addresses are computed ahead of the caller's loops, and crowd their registers.
    asm volatile("" : "+r"(place.lane));
    u16(*tile)[PITCH] = (u16(*)[PITCH])staging + threadIdx.x / 32 * TILE;
    __syncwarp();
    UNROLL for (int half = 0; half < 2; half++) {
        float factor = half ? factors.y : factors.x;
        UNROLL for (int group = 0; group < GROUPS; group++) {
            u32 pair = pack(ELEMENT, sums[group][2 * half] * factor, sums[group][2 * half + 1] * factor);
            *(u32*)&tile[place.lane / 4 + 8 * half][8 * group + place.lane % 4 * 2] = place.row(half) < place.tokens ? pair : 0;
        }
    }
    __syncwarp();
    matrix += place.first_row * pitch;
    UNROLL for (int first = 0; first < TILE * GROUPS; first += 32) {
        u32 index = first + place.lane, row = index / GROUPS, column = index % GROUPS * 8;
        if (row < TILE && place.first_row + row < place.tokens)
            *(uint4*)(matrix + (row * (u32)pitch + column)) = *(const uint4*)&tile[row][column];
    }
}

// Stores one of the three parts of the gradient, and leaves the sums of its rounded columns in `column_sums`.
INLINE void store_gradient(const Buffer& result, int part, const Sums& sums, float factor, float* column_sums, void* staging, const Place& place) {
    store_rows(place.matrix(result, 3, part), 3 * place.width, sums, {factor, factor}, staging, place);
    Sums totals = {};
    accumulate(totals, {{1, 1, 1, 1}, {1, 1, 1, 1}}, (u16(*)[PITCH])staging + threadIdx.x / 32 * TILE);
    if (place.lane >= 4) return;
    UNROLL for (int group = 0; group < GROUPS; group++) ((float2*)column_sums)[4 * group + place.lane] = {totals[group][0], totals[group][1]};
}

INLINE void mask_past_the_end(Scores& scores, int first_token, const Place& place) {
    UNROLL for (int i = 0; i < 8; i++)
        if (first_token + i / 4 * 8 + place.lane % 4 * 2 + i % 2 >= place.tokens) scores[i / 4][i % 4] = -INFINITY;
}

// A softmax over scores that arrive a few tiles at a time, and the values that it has mixed so far.
struct Softmax {
    Sums mixed = {};
    float maxima[2] = {-INFINITY, -INFINITY}, totals[2] = {};

    // Turns `scores` into weights, which the caller then adds to `mixed`.
    template <int TILES> INLINE void weigh(Scores (&scores)[TILES], float to_log2) {
        ::weigh(scores, mixed, maxima, totals, to_log2);
    }

    INLINE void store(const Buffer& output, const Buffer& log_sums, void* staging, const Place& place) {
        UNROLL for (int half = 0; half < 2; half++) {
            totals[half] = row_sum(totals[half]);
            if (place.lane % 4 == 0 && place.row(half) < place.tokens)
                ((float*)log_sums.data)[place.head * place.tokens + place.row(half)] = (maxima[half] + log2f(totals[half])) / LOG2_E;
        }
        store_rows(place.matrix(output, 1, 0), place.width, mixed, {1 / totals[0], 1 / totals[1]}, staging, place);
    }
};

// The backward pass needs two terms of each query: its log sum in base 2, and its output dotted with its gradient.
// This turns the gradients of the weights into those of the scores, where a row is a query.
INLINE void differentiate_rows(const Scores& scores, Scores& slopes, const float2 (&terms)[2], float to_log2) {
    UNROLL for (int i = 0; i < 8; i++) {
        float2 term = terms[i % 4 / 2];
        slopes[i / 4][i % 4] = fast_exp2(scores[i / 4][i % 4] * to_log2 - term.x) * (slopes[i / 4][i % 4] - term.y);
    }
}

// The same where a column is a query. It also turns `scores` into weights.
INLINE void differentiate_columns(Scores& scores, Scores& slopes, const float2* terms, float to_log2) {
    UNROLL for (int group = 0; group < 2; group++) {
        float4 pair = *(const float4*)&terms[8 * group + threadIdx.x % 4 * 2];
        UNROLL for (int i = 0; i < 4; i++) {
            scores[group][i] = fast_exp2(scores[group][i] * to_log2 - (i % 2 ? pair.z : pair.x));
            slopes[group][i] = scores[group][i] * (slopes[group][i] - (i % 2 ? pair.w : pair.y));
        }
    }
}
