// The warpgroup of one_pass.cu that sums the gradients of queries.
#pragma once
#include "one_pass.cuh"

// `sums` become a chunk's products with the turn's keys.
INLINE void multiply_by_keys(Sums& sums, const Turn& turn, u32 passed) {
    #pragma unroll 1
    for (int part = 0; part < PARTS; part++) {
        shared->written[part].wait(passed);
        if (turn.has(part)) {
            const u64 grads = descriptor(shared_address(shared->score_grads[part]), 16, 1024, SWIZZLE_128);
            begin_products();
            UNROLL for (int tile = 0; tile < TILES; tile++)
                multiply<HEAD, true, true>(sums[0], advanced(grads, tile * sizeof(ScoreGrads)), shared->keys[turn.count % 2][part].rows(tile), part > 0 || tile > 0);
            end_products(), wait_for_products();
            pin<HEAD>(sums[0]);
        }
        if (threadIdx.x % 32 == 0) shared->multiplied[part].arrive();
    }
}

// The keys that no block has, with the scores' gradients from row_terms.cu.
INLINE void add_last_keys(Sums& sums, uint4 grads) {
    const u32 operand[1][2][2] = {{{grads.x, grads.y}, {grads.z, grads.w}}};
    begin_products();
    shared->last_keys.accumulate(sums, operand);
    end_products(), wait_for_products();
    pin<HEAD>(sums[0]);
}

// One tile's sums on their way through a team. A block waits only for one that was launched before it, so none waits for ever.
struct Relay {
    float4* carried;
    // How many blocks have added theirs.
    u32* added;

    INLINE void wait_for(u32 rank) const {
        for (u32 seen = 0; seen < rank;) asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(added) : "memory");
    }

    INLINE void pass_on(const Sums& sums, u32 rank) const {
        wait_for(rank);
        UNROLL for (int group = 0; group < GROUPS; group++) {
            if (rank == 0) __stcg(carried + 32 * group, (const float4&)sums[group]);
            else atomicAdd(carried + 32 * group, (const float4&)sums[group]);
        }
        __syncwarp();
        if (threadIdx.x % 32 == 0) asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(added), "r"(rank + 1) : "memory");
    }

    INLINE void finish(Sums& sums, u32 rank) const {
        if (rank == 0) return;
        wait_for(rank);
        UNROLL for (int group = 0; group < GROUPS; group++) {
            const float4 earlier = __ldcg(carried + 32 * group);
            UNROLL for (int i = 0; i < 4; i++) sums[group][i] += (&earlier.x)[i];
        }
    }
};

INLINE void sum_queries(const Sizes& sizes, const uint4* last_grads, const Relay& relays, const Result& result, float scale, int warp) {
    const u32 lane = threadIdx.x % 32, rank = blockIdx.x % sizes.team;
    const bool takes_last_keys = rank == 0 && last_grads;
    u32 passed = 0;
    for (Turn turn = {sizes}; turn.exists(); turn.advance()) {
        shared->key_ring.wait_for_load(turn.count);
        shared->last_key_ring.wait_for_load(turn.count);
        #pragma unroll 1
        for (u32 tile = warp; tile < sizes.chunks() * TILES; tile += TILES, passed++) {
            const bool is_active = tile < sizes.tiles();
            const u64 index = turn.head * sizes.tiles() + tile;
            const uint4 own_last_grads = is_active && takes_last_keys ? last_grads[index * 32 + lane] : uint4{};
            Sums sums;
            multiply_by_keys(sums, turn, passed);
            if (takes_last_keys) add_last_keys(sums, own_last_grads);
            if (!is_active) continue;

            const Relay relay = {relays.carried + index * (GROUPS * 32) + lane, relays.added + index};
            if (rank + 1 < sizes.team) {
                relay.pass_on(sums, rank);
            } else {
                relay.finish(sums, rank);
                result.store(0, sums, scale, Place(sizes.tokens, sizes.heads, turn.head, tile * TILE), sizes.heads);
            }
        }
        shared->key_ring.release(turn.count);
        shared->last_key_ring.release(turn.count);
    }
    wait_for_stored_boxes();
}
