// Attention's backward pass on Hopper, with every score computed once.
//
// A team of neighbouring blocks takes a head at each turn, and each of them 256 of its keys. Two warpgroups each sum the
// gradients of two parts of 64 keys and values, while the queries pass by in chunks. They leave the scores' gradients in
// shared memory, where a third multiplies them by the keys. The blocks add up those products in the order of their
// ranks. Two warps of a fourth ask the copy engine for everything.
//
// row_terms.cu runs first. The last chunk has `LAST_TILES` tiles.
// target: sm_90a
// variant: ELEMENT=BF16 HEAD=72 SPAN=16 LAST_TILES=1
// variant: ELEMENT=BF16 HEAD=64 SPAN=64 LAST_TILES=2
// variant: ELEMENT=F16 HEAD=32 SPAN=32 LAST_TILES=4
#include "sum_keys.cuh"
#include "sum_queries.cuh"

INLINE void fetch_stages(const Sizes& sizes, const TensorMap& qkv, const TensorMap& gradient, const float2* row_terms) {
    u32 passed = 0;
    for (Turn turn = {sizes}; turn.exists(); turn.advance()) {
        #pragma unroll 1
        for (u32 tile = 0; tile < sizes.tiles(); tile += TILES, passed++) {
            const int term_bytes = min(TILES, sizes.tiles() - tile) * TILE * sizeof(float2);
            Stage& stage = shared->stages[passed % STAGES];
            Barrier& loaded = shared->stage_ring.begin_load(passed, sizeof(Stage) + term_bytes);
            stage.queries.fetch(qkv, 0, turn.head, sizes.heads, tile * TILE, loaded);
            stage.grads.fetch(gradient, 0, turn.head, sizes.heads, tile * TILE, loaded);
            copy_run(shared->row_terms[passed % STAGES], row_terms + (u64)(turn.head * sizes.tiles() + tile) * TILE, term_bytes, loaded);
        }
    }
}

// The keys of a turn, or its values.
template <int SLOTS> INLINE void fetch_parts(const Turn& turn, const TensorMap& qkv, int which, Matrix (&parts)[PARTS], Ring<SLOTS>& ring) {
    Barrier& loaded = ring.begin_load(turn.count, sizeof(parts));
    #pragma unroll 1
    for (int part = 0; part < PARTS; part++) parts[part].fetch(qkv, which, turn.head, turn.sizes.heads, turn.first_key(part), loaded);
}

INLINE void fetch_turns(const Sizes& sizes, const TensorMap& qkv, const TensorMap& qkv_tiles) {
    for (Turn turn = {sizes}; turn.exists(); turn.advance()) {
        fetch_parts(turn, qkv, 1, shared->keys[turn.count % 2], shared->key_ring);
        fetch_parts(turn, qkv, 2, shared->values, shared->value_ring);
        Barrier& loaded = shared->last_key_ring.begin_load(turn.count, sizeof(shared->last_keys));
        shared->last_keys.fetch(qkv_tiles, 1, turn.head, sizes.heads, sizes.team * KEYS, loaded);
    }
}

KERNEL void __launch_bounds__(32 * (KEY_WARPS + QUERY_WARPS + 4), 1) attention_gradient(
    const __grid_constant__ TensorMap qkv, const __grid_constant__ TensorMap gradient, const __grid_constant__ TensorMap qkv_tiles,
    const __grid_constant__ TensorMap result_tiles, Buffer row_terms, Buffer last_grads, Buffer carried, Buffer added, Buffer partials,
    i64 tokens, i64 heads, float scale, i64 batch, i64 team) {
    shared->stage_ring.set_up(KEY_WARPS), shared->value_ring.set_up(KEY_WARPS);
    // The queries' warps are the last to read the keys.
    shared->key_ring.set_up(QUERY_WARPS), shared->last_key_ring.set_up(QUERY_WARPS);
    if (threadIdx.x < PARTS) shared->written[threadIdx.x].set_up(TILES), shared->multiplied[threadIdx.x].set_up(QUERY_WARPS);
    publish_barriers();
    const Sizes sizes = {(int)tokens, (int)heads, (u32)(batch * heads), (u32)team};
    const Result result = {result_tiles, partials};
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp < KEY_WARPS) {
        raise_registers<208>();
        sum_keys_and_values(sizes, result, scale, warp);
    } else if (warp < KEY_WARPS + QUERY_WARPS) {
        lower_registers<72>();
        sum_queries(sizes, (const uint4*)last_grads.data, {(float4*)carried.data, (u32*)added.data}, result, scale, warp - KEY_WARPS);
    } else {
        lower_registers<24>();
        if (warp % 4 == 0 && is_elected()) fetch_stages(sizes, qkv, gradient, (const float2*)row_terms.data);
        if (warp % 4 == 1 && is_elected()) fetch_turns(sizes, qkv, qkv_tiles);
    }
}
