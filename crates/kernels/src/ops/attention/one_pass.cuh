// What the warpgroups of one_pass.cu share.
#pragma once
#include "boxes.cuh"

constexpr int PARTS = 4, KEYS = PARTS * CHUNK, STAGES = 2, TILES = CHUNK / TILE;
constexpr int KEY_WARPS = 8, QUERY_WARPS = 4, OWN_PARTS = 2;

struct Stage {
    Matrix queries, grads;
};

// A row for each of a warp's keys. For the 128-byte swizzle, piece `i` of row `r` is at `i ^ r % 8`.
typedef uint4 ScoreGrads[TILE][CHUNK / 8];

struct Shared {
    // The next turn's keys arrive during this one. There is no room to do that for the values.
    Matrix keys[2][PARTS], values[PARTS];
    Stage stages[STAGES];
    ScoreGrads score_grads[PARTS][TILES];
    Boxes<TILE> last_keys;
    float2 row_terms[STAGES][CHUNK];
    alignas(128) Staging staging[KEY_WARPS + QUERY_WARPS];
    // Every lane reads row terms, and racecheck reports those reads if one lane arrives for its whole warp.
    Ring<STAGES, 32> stage_ring;
    Ring<2> key_ring;
    Ring<1> value_ring, last_key_ring;
    // For each part's `score_grads`.
    Barrier written[PARTS], multiplied[PARTS];
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ __align__(1024) Shared shared[];

struct Sizes {
    int tokens, heads;
    u32 all_heads, team;

    INLINE u32 chunks() const { return (u32)(tokens + CHUNK - 1) / CHUNK; }
    INLINE u32 tiles() const { return (u32)(tokens + TILE - 1) / TILE; }
};

// The block's turns, one after another.
struct Turn {
    const Sizes& sizes;
    // The last `share` of the keys may be small, so the blocks of a team take it in turn.
    u32 count = 0, head = blockIdx.x / sizes.team, share = blockIdx.x % sizes.team;

    INLINE bool exists() const { return head < sizes.all_heads; }
    INLINE int first_key(int part) const { return share * KEYS + part * CHUNK; }
    INLINE bool has(int part) const { return first_key(part) < sizes.tokens; }

    INLINE void advance() {
        count++, head += gridDim.x / sizes.team;
        if (++share == sizes.team) share = 0;
    }
};

// The twin of `store_gradient`. The copy engine takes the rows, so that the warp need not wait for memory.
struct Result {
    const TensorMap& map;
    const Buffer& partials;

    INLINE void store(int part, const Sums& sums, float factor, Place place, int heads) const {
        Staging& staging = shared->staging[threadIdx.x / 32];
        u32 rows[GROUPS][2];
        round_rows(rows, sums, {factor, factor});
        // Otherwise the addresses are computed ahead of the caller's loops, and crowd their registers.
        asm volatile("mov.u32 %0, %%laneid;" : "=r"(place.lane));
        wait_for_stored_boxes();
        __syncwarp();
        UNROLL for (int slice = 0; slice < SLICES; slice++) {
            const u32(&left)[2] = rows[2 * slice], (&right)[2] = rows[min(2 * slice + 1, GROUPS - 1)];
            store_matrices(squares_of(staging, slice, place), left[0], right[0], left[1], right[1]);
        }
        publish_stores();
        __syncwarp();
        if (is_elected()) store_box(map, {(int)place.sequence, place.first_row, part * heads + (int)place.column / HEAD, 0}, staging);
        store_column_sums(place.partial_sums(partials, part), staging, place);
    }
};
