// Rows of a head in shared memory, as Hopper's copy engine leaves them and its tensor cores read them.
#pragma once
#include "pipeline.cuh"
#include "warp.cuh"
#include "wgmma.cuh"

// All that a block may have. As in launch.rs.
constexpr int SHARED_BYTES = 227 << 10;

// A box has `SPAN` columns, which are one row of a swizzle's pattern.
constexpr int BOXES = (HEAD + SPAN - 1) / SPAN;
constexpr Swizzle SWIZZLE = SPAN == 64 ? SWIZZLE_128 : SPAN == 32 ? SWIZZLE_64 : SWIZZLE_32;

// The copy engine fills what is past the head or the sequence with zeros.
template <int ROWS> struct Boxes {
    u16 boxes[BOXES][ROWS][SPAN];

    // `map` is `[batch, tokens, parts * heads, HEAD]`, in boxes of `ROWS` tokens.
    INLINE void fetch(const TensorMap& map, int part, u32 head, u32 heads, int token, Barrier& loaded) {
        const int sequence = head / heads, within = part * heads + head % heads;
        UNROLL for (int box = 0; box < BOXES; box++) copy_box(boxes[box], map, {sequence, token, within, box * SPAN}, loaded);
    }

    // The operand of a sum over 16 of the columns, with the rows from `first_tile` on.
    INLINE u64 columns(int slice, int first_tile = 0) const {
        const int column = 16 * slice, bytes = ((column / SPAN * ROWS + first_tile * TILE) * SPAN + column % SPAN) * sizeof(u16);
        return advanced(descriptor(shared_address(boxes), 16, 8 * sizeof(boxes[0][0]), SWIZZLE), bytes);
    }

    // The operand of a sum over 16 of the rows.
    INLINE u64 rows(int tile) const {
        return advanced(descriptor(shared_address(boxes), sizeof(boxes[0]), 8 * sizeof(boxes[0][0]), SWIZZLE), tile * TILE * sizeof(boxes[0][0]));
    }

    // Starts `sums += weights rows`.
    template <int COUNT> INLINE void accumulate(Sums& sums, const u32 (&weights)[COUNT][2][2], int first_tile = 0) const {
        UNROLL for (int tile = 0; tile < COUNT; tile++) multiply<HEAD, true>(sums[0], weights[tile][0], weights[tile][1], rows(first_tile + tile), true);
    }
};

typedef Boxes<CHUNK> Matrix;
