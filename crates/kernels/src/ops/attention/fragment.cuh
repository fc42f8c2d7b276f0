// A warp's 16 rows, moved between memory and registers 16 bytes a lane with no shared memory between.
//
// That shuffles each 32 columns: word `i` of lane `j` stands where word `j` of group `i` would. All matrices of a head are
// shuffled alike, so sums over columns are the same, and results come out in the order that they are stored in.
#pragma once
#include "warp.cuh"

// Where this lane's two values of `group` are in `row`. Groups past the last whole 32 columns keep their order.
template <typename T> INLINE T* pair_in(T* row, int group) {
    u32 quarter = threadIdx.x % 4;
    return group < GROUPS / 4 * 4 ? row + 8 * quarter + (group / 4 * 32 + group % 4 * 2) : row + 2 * quarter + 8 * group;
}

// Rows past the end repeat the last one.
INLINE void load_shuffled(Rows& rows, const u16* matrix, u32 pitch, const Place& place) {
    UNROLL for (int half = 0; half < 2; half++) {
        const u16* row = matrix + min(place.row(half), place.tokens - 1) * pitch;
        UNROLL for (int group = 0; group + 4 <= GROUPS; group += 4)
            asm volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];"
                         : "=r"(rows[group][half]), "=r"(rows[group + 1][half]), "=r"(rows[group + 2][half]), "=r"(rows[group + 3][half])
                         : "l"(pair_in(row, group)));
        UNROLL for (int group = GROUPS / 4 * 4; group < GROUPS; group++)
            asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(rows[group][half]) : "l"(pair_in(row, group)));
    }
}

INLINE void store_shuffled(u16* matrix, u32 pitch, const Rows& rows, const Place& place) {
    UNROLL for (int half = 0; half < 2; half++) {
        if (place.row(half) >= place.tokens) continue;
        u16* row = matrix + place.row(half) * pitch;
        UNROLL for (int group = 0; group + 4 <= GROUPS; group += 4)
            *(uint4*)pair_in(row, group) = {rows[group][half], rows[group + 1][half], rows[group + 2][half], rows[group + 3][half]};
        UNROLL for (int group = GROUPS / 4 * 4; group < GROUPS; group++) *(u32*)pair_in(row, group) = rows[group][half];
    }
}

// The twin of `store_gradient`.
INLINE void store_shuffled_gradient(const Buffer& result, const Buffer& partials, int part, const Sums& sums, float factor, const Place& place) {
    Rows rows;
    round_rows(rows, sums, {factor, factor});
    store_shuffled(place.matrix(result, 3, part), 3 * place.width, rows, place);
    u32 inside[2][2];
    UNROLL for (int half = 0; half < 2; half++) {
        int row = place.first_row + 8 * half + place.lane % 4 * 2;
        inside[half][0] = inside[half][1] = pack(ELEMENT, row < place.tokens, row + 1 < place.tokens);
    }
    Sums totals = {};
    UNROLL for (int group = 0; group < GROUPS; group++) mma16(totals[group], inside[0], inside[1], transposed(rows[group][0]), transposed(rows[group][1]));
    float* column_sums = place.partial_sums(partials, part);
    if (place.lane < 4) UNROLL for (int group = 0; group < GROUPS; group++) *(float2*)pair_in(column_sums, group) = {totals[group][0], totals[group][1]};
}
