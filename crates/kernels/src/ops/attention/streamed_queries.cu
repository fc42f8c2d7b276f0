// The query gradient's kernel of attention.cu for long sequences on Hopper. streamed.cuh says how it is laid out.
// target: sm_90a
// variant: ELEMENT=BF16 HEAD=72 WARPS=8 LAST_TILES=1
// variant: ELEMENT=BF16 HEAD=64 WARPS=8 LAST_TILES=2
// variant: ELEMENT=F16 HEAD=32 WARPS=8 LAST_TILES=4
constexpr int OWN = 3;
constexpr bool HAS_ROW_TERMS = false;
#include "streamed.cuh"

KERNEL void __launch_bounds__(THREADS, 1) attention_query_gradient(
    const __grid_constant__ TensorMap qkv_map, Buffer qkv, Buffer output, Buffer log_sums, Buffer gradient, Buffer row_terms, Buffer result,
    Buffer partials, i64 tokens, i64 heads, float scale, i64 batch) {
    Task task(batch, tokens, heads);
    run_block(task, {qkv_map, 1}, {qkv_map, 2}, nullptr, [&](int warp) {
        float own_log_sums[2];
        auto fetch = [&](const Place& place) {
            fetch_own(0, place.matrix(qkv, 3, 0), 3 * place.width, place);
            fetch_own(1, place.matrix(gradient, 1, 0), place.width, place);
            fetch_own(2, place.matrix(output, 1, 0), place.width, place);
            load_log_sums(own_log_sums, log_sums, place);
        };
        fetch(task.place(warp));
        for (Reader reader; task.exists(); task = task.next()) {
            Slices queries, output_grads, context;
            take_own(queries, output_grads, context);
            const Place place = task.place(warp);
            float2 terms[2];
            leave_terms(terms, output_grads, context, own_log_sums, row_terms, place);
            if (task.next().exists()) fetch(task.next().place(warp));
            Sums sums = {};
            reader.read(
                task, warp,
                [&](const Stage& stage, auto& chunk) {
                    stage.first.multiply_transposed(chunk.scores, queries);
                    stage.second.multiply_transposed(chunk.grads, output_grads);
                },
                [&](const Stage& stage, auto& chunk) {
                    auto& [scores, grads] = chunk;
                    constexpr int COUNT = sizeof(scores) / sizeof(Scores);
                    pin<COUNT * TILE>(scores[0][0]), pin<COUNT * TILE>(grads[0][0]);
                    if (chunk.IS_LAST) mask_past_the_end(scores[COUNT - 1], place.padded() - TILE, place);
                    UNROLL for (int tile = 0; tile < COUNT; tile++) differentiate_rows(scores[tile], grads[tile], terms, scale * LOG2_E);
                    u32 rounded[COUNT][2][2];
                    round(rounded, grads), pin<HEAD>(sums[0]);
                    begin_products();
                    stage.first.accumulate(sums, rounded);
                });
            pin<HEAD>(sums[0]);
            if (place.active()) store_gradient(result, partials, 0, sums, scale, shared->staging, place);
        }
    });
}
