// What Sconce's own matrix products share: the operands, the order of tiles, and the way out to memory.
#pragma once
#include "common.cuh"

// Operands move in boxes of 64 by 64 values. A step of the sum is one box deep.
constexpr int BOX = 64;

// The twin of `Product` in mod.rs. `a` and `b` are as stored, with contiguous rows that start at multiples of 16 bytes.
struct Product {
    View a, b, c;
    Buffer bias;
    // The batch of `c` counts `splits` matrices for each of the operands', and each takes `steps` of the sum.
    i64 k, splits, steps;
    // `aligned` says that the bias and every row of `c` start at multiples of 16 bytes.
    i64 accumulate, aligned;
    double alpha;
};
TWIN(Product, 336, AT(a, 0) && AT(b, 88) && AT(c, 176) && AT(bias, 264) && AT(k, 288) && AT(splits, 296) &&
     AT(steps, 304) && AT(accumulate, 312) && AT(aligned, 320) && AT(alpha, 328));

template <int HEIGHT, int WIDTH> struct Tile {
    // Tiles go down a band of this many before they go across, so that those in progress share operands in L2.
    static constexpr u32 BAND = 8;
    u32 matrix;
    int row, column, first_step, steps;

    static INLINE u32 down(const Product& p) { return ((u32)p.c.dims[2] + HEIGHT - 1) / HEIGHT; }
    static INLINE u32 across(const Product& p) { return ((u32)p.c.dims[3] + WIDTH - 1) / WIDTH; }

    INLINE Tile(const Product& p, u32 index) {
        u32 per_matrix = down(p) * across(p), per_band = BAND * across(p);
        matrix = index / per_matrix;
        u32 top = index % per_matrix / per_band * BAND, in_band = index % per_matrix % per_band;
        u32 band_height = min(BAND, down(p) - top);
        row = (top + in_band % band_height) * HEIGHT;
        column = in_band / band_height * WIDTH;
        first_step = matrix % (u32)p.splits * (int)p.steps;
        steps = min((int)p.steps, ((int)p.k + BOX - 1) / BOX - first_step);
    }
};

// Stores eight neighbouring sums, or those that are inside `c`. `start` is the offset of their matrix.
INLINE void finish(const Product& p, i64 start, int row, int column, float (&sums)[8]) {
    const int left = (int)p.c.dims[3] - column;
    if (row >= (int)p.c.dims[2] || left <= 0) return;
    const i64 at = start + row * p.c.strides[2] + column;
    const float alpha = p.alpha;
    if (p.aligned && left >= 8) {
        float added[8] = {};
        if (p.bias.data) load(p.bias, OUTPUT, column, added);
        else if (p.accumulate) load(p.c.buffer, OUTPUT, at, added);
        UNROLL for (int i = 0; i < 8; i++) sums[i] = alpha * sums[i] + added[i];
        store(p.c.buffer, OUTPUT, at, sums);
        return;
    }
    UNROLL for (int i = 0; i < 8; i++) {
        if (i >= left) break;
        float added[1] = {};
        if (p.bias.data) load(p.bias, OUTPUT, column + i, added);
        else if (p.accumulate) load(p.c.buffer, OUTPUT, at + i, added);
        float value[1] = {alpha * sums[i] + added[0]};
        store(p.c.buffer, OUTPUT, at + i, value);
    }
}

// Where a warp turns 16 by 32 sums from the layout of `mma` into runs of eight. The padding is against bank conflicts.
typedef float Staging[16][32 + 8];

// Stores a warp's 16 rows of `COLUMNS` sums, which are four for each group of eight columns.
template <int COLUMNS> INLINE void finish_rows(const Product& p, i64 start, int top, int left, const float* sums, Staging& staging) {
    const int line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    UNROLL for (int strip = 0; strip < COLUMNS / 32; strip++) {
        __syncwarp();
        UNROLL for (int group = 0; group < 4; group++) UNROLL for (int half = 0; half < 2; half++) {
            const float* pair = sums + 4 * (4 * strip + group) + 2 * half;
            *(float2*)&staging[line + 8 * half][8 * group + 2 * quarter] = {pair[0], pair[1]};
        }
        __syncwarp();
        #pragma unroll 1
        for (int row = line; row < 16; row += 8) {
            float run[8];
            load({(char*)staging[row], 32, F32}, F32, 8 * quarter, run);
            finish(p, start, top + row, left + 32 * strip + 8 * quarter, run);
        }
    }
}
