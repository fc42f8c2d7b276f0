// The two warpgroups of one_pass.cu that sum the gradients of keys and values.
#pragma once
#include "one_pass.cuh"

// Starts `scores = own rowsᵀ`, for `COUNT` tiles of `rows`.
template <int COUNT> INLINE void multiply_transposed(Scores (&scores)[COUNT], const Matrix& own, const Matrix& rows, int first_tile) {
    UNROLL for (int slice = 0; slice < SLICES; slice++)
        multiply<COUNT * TILE, false>(scores[0][0], own.columns(slice), rows.columns(slice, first_tile), slice > 0);
}

// Keys past the end are zeros, whose weight could be infinite.
template <int COUNT> INLINE void hide_missing_keys(Scores (&scores)[COUNT], int keys) {
    if (keys >= TILE) return;
    UNROLL for (int i = 0; i < 8 * COUNT; i++)
        if ((int)threadIdx.x % 32 / 4 + i / 2 % 2 * 8 >= keys) scores[i / 8][i / 4 % 2][i % 4] = -INFINITY;
}

// What a warp holds of one part. It owns keys and values, so its scores are transposed: a column is a query.
struct Part {
    Sums key_sums = {}, value_sums = {};

    // Adds `COUNT` tiles of a stage's queries. Beside two parts' sums, the registers hold no more than two.
    template <int COUNT>
    INLINE void add(const Matrix& keys, const Matrix& values, int valid_keys, u32 slot, int first_tile, float to_log2, ScoreGrads& score_grads) {
        const Stage& stage = shared->stages[slot];
        Scores weights[COUNT], grads[COUNT];
        begin_products();
        multiply_transposed(weights, keys, stage.queries, first_tile);
        multiply_transposed(grads, values, stage.grads, first_tile);
        end_products(), wait_for_products();
        pin<COUNT * TILE>(weights[0][0]), pin<COUNT * TILE>(grads[0][0]);

        hide_missing_keys(weights, valid_keys);
        UNROLL for (int tile = 0; tile < COUNT; tile++)
            differentiate_columns(weights[tile], grads[tile], shared->row_terms[slot] + (first_tile + tile) * TILE, to_log2);
        u32 rounded_weights[COUNT][2][2], rounded_grads[COUNT][2][2];
        round(rounded_weights, weights), round(rounded_grads, grads);

        pin<HEAD>(key_sums[0]), pin<HEAD>(value_sums[0]);
        begin_products();
        stage.grads.accumulate(value_sums, rounded_weights, first_tile);
        stage.queries.accumulate(key_sums, rounded_grads, first_tile);
        end_products();
        const int lane = threadIdx.x % 32;
        UNROLL for (int tile = 0; tile < COUNT; tile++) {
            const auto& [low, high] = rounded_grads[tile];
            store_matrices(&score_grads[lane % 16][(2 * (first_tile + tile) + lane / 16) ^ lane % 8], low[0], low[1], high[0], high[1]);
        }
        wait_for_products();
        pin<HEAD>(key_sums[0]), pin<HEAD>(value_sums[0]);
    }
};

INLINE void sum_keys_and_values(const Sizes& sizes, const Result& result, float scale, int warp) {
    auto part_of = [&](int own) { return 2 * own + warp / 4; };
    u32 passed = 0;
    for (Turn turn = {sizes}; turn.exists(); turn.advance()) {
        auto first_key = [&](int own) { return turn.first_key(part_of(own)) + warp % 4 * TILE; };
        Part parts[OWN_PARTS];
        auto take_chunk = [&](auto tiles) {
            shared->stage_ring.wait_for_load(passed);
            UNROLL for (int own = 0; own < OWN_PARTS; own++) {
                const int part = part_of(own), valid_keys = sizes.tokens - first_key(own);
                const Matrix &keys = shared->keys[turn.count % 2][part], &values = shared->values[part];
                ScoreGrads& score_grads = shared->score_grads[part][warp % 4];
                shared->multiplied[part].wait(passed - 1);
                if (turn.has(part)) {
                    #pragma unroll 1
                    for (int tile = 0; tile + 2 <= tiles.value; tile += 2)
                        parts[own].add<2>(keys, values, valid_keys, passed % STAGES, tile, scale * LOG2_E, score_grads);
                    if constexpr (tiles.value % 2) parts[own].add<1>(keys, values, valid_keys, passed % STAGES, tiles.value - 1, scale * LOG2_E, score_grads);
                }
                publish_stores();
                __syncwarp();
                if (threadIdx.x % 32 == 0) shared->written[part].arrive();
            }
            shared->stage_ring.release(passed++);
        };
        shared->key_ring.wait_for_load(turn.count);
        shared->value_ring.wait_for_load(turn.count);
        #pragma unroll 1
        for (u32 left = sizes.chunks(); left > 1; left--) take_chunk(Constant<TILES>());
        take_chunk(Constant<LAST_TILES>());
        shared->value_ring.release(turn.count);

        UNROLL for (int own = 0; own < OWN_PARTS; own++) {
            const Place place(sizes.tokens, sizes.heads, turn.head, first_key(own));
            if (!place.active()) continue;
            result.store(1, parts[own].key_sums, scale, place, sizes.heads);
            result.store(2, parts[own].value_sums, 1, place, sizes.heads);
        }
    }
    wait_for_stored_boxes();
}
