// The key and value gradients' kernel of attention.cu for long sequences on Hopper. streamed.cuh says how it is laid out.
// target: sm_90a
// variant: ELEMENT=BF16 HEAD=72 WARPS=8 LAST_TILES=1
// variant: ELEMENT=BF16 HEAD=64 WARPS=8 LAST_TILES=2
// variant: ELEMENT=F16 HEAD=32 WARPS=8 LAST_TILES=4
constexpr int OWN = 2;
constexpr bool HAS_ROW_TERMS = true;
#include "streamed.cuh"

// The warp owns keys and values, so its scores are transposed: a column is a query.
KERNEL void __launch_bounds__(THREADS, 1) attention_key_value_gradient(
    const __grid_constant__ TensorMap qkv_map, const __grid_constant__ TensorMap gradient_map, Buffer qkv, Buffer, Buffer row_terms, Buffer result,
    Buffer partials, i64 tokens, i64 heads, float scale, i64 batch) {
    Task task(batch, tokens, heads);
    run_block(task, {qkv_map, 0}, {gradient_map, 0}, (const float2*)row_terms.data, [&](int warp) {
        auto fetch = [&](const Place& place) {
            fetch_own(0, place.matrix(qkv, 3, 1), 3 * place.width, place);
            fetch_own(1, place.matrix(qkv, 3, 2), 3 * place.width, place);
        };
        fetch(task.place(warp));
        for (Reader reader; task.exists(); task = task.next()) {
            Slices keys, values;
            take_own(keys, values);
            if (task.next().exists()) fetch(task.next().place(warp));
            Sums key_sums = {}, value_sums = {};
            reader.read(
                task, warp,
                [&](const Stage& stage, auto& chunk) {
                    stage.first.multiply_transposed(chunk.scores, keys);
                    stage.second.multiply_transposed(chunk.grads, values);
                },
                [&](const Stage& stage, auto& chunk) {
                    auto& [weights, grads] = chunk;
                    constexpr int COUNT = sizeof(weights) / sizeof(Scores);
                    pin<COUNT * TILE>(weights[0][0]), pin<COUNT * TILE>(grads[0][0]);
                    UNROLL for (int tile = 0; tile < COUNT; tile++)
                        differentiate_columns(weights[tile], grads[tile], stage.row_terms + tile * TILE, scale * LOG2_E);
                    u32 rounded_weights[COUNT][2][2], rounded_grads[COUNT][2][2];
                    round(rounded_weights, weights), round(rounded_grads, grads);
                    pin<HEAD>(key_sums[0]), pin<HEAD>(value_sums[0]);
                    begin_products();
                    stage.second.accumulate(value_sums, rounded_weights);
                    stage.first.accumulate(key_sums, rounded_grads);
                });
            pin<HEAD>(key_sums[0]), pin<HEAD>(value_sums[0]);
            const Place place = task.place(warp);
            if (!place.active()) continue;
            store_gradient(result, partials, 1, key_sums, scale, shared->staging, place);
            store_gradient(result, partials, 2, value_sums, 1, shared->staging, place);
        }
    });
}
