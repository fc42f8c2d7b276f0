// The forward kernel of attention.cu for long sequences on Hopper. streamed.cuh says how it is laid out.
// target: sm_90a
// variant: ELEMENT=BF16 HEAD=72 WARPS=12 LAST_TILES=1
// variant: ELEMENT=BF16 HEAD=64 WARPS=12 LAST_TILES=2
// variant: ELEMENT=F16 HEAD=32 WARPS=12 LAST_TILES=4
constexpr int OWN = 1;
constexpr bool HAS_ROW_TERMS = false;
#include "streamed.cuh"

KERNEL void __launch_bounds__(THREADS, 1) attention(
    const __grid_constant__ TensorMap qkv_map, Buffer qkv, Buffer output, Buffer log_sums, i64 tokens, i64 heads, float scale, i64 batch) {
    Task task(batch, tokens, heads);
    run_block(task, {qkv_map, 1}, {qkv_map, 2}, nullptr, [&](int warp) {
        auto fetch = [&](const Place& place) { fetch_own(0, place.matrix(qkv, 3, 0), 3 * place.width, place); };
        fetch(task.place(warp));
        for (Reader reader; task.exists(); task = task.next()) {
            Slices queries;
            take_own(queries);
            if (task.next().exists()) fetch(task.next().place(warp));
            const Place place = task.place(warp);
            Softmax softmax;
            reader.read(
                task, warp, [&](const Stage& stage, auto& chunk) { stage.first.multiply_transposed(chunk.scores, queries); },
                [&](const Stage& stage, auto& chunk) {
                    auto& scores = chunk.scores;
                    constexpr int COUNT = sizeof(scores) / sizeof(Scores);
                    pin<COUNT * TILE>(scores[0][0]), pin<HEAD>(softmax.context[0]);
                    if (chunk.IS_LAST) mask_past_the_end(scores[COUNT - 1], place.padded() - TILE, place);
                    softmax.weigh(scores, scale * LOG2_E);
                    u32 weights[COUNT][2][2];
                    round(weights, scores), pin<HEAD>(softmax.context[0]);
                    begin_products();
                    stage.second.accumulate(softmax.context, weights);
                });
            pin<HEAD>(softmax.context[0]);
            if (place.active())
                store_rows(place.matrix(output, 1, 0), place.width, softmax.context, softmax.finish(log_sums, place), shared->staging, place);
        }
    });
}
