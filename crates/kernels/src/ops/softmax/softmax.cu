// A warp takes a row. Its later passes over the row hit the L1 cache.
#include "common.cuh"

KERNEL void softmax(Buffer scores, Buffer probabilities, i64 rows, i64 keys, i64 stride, Buffer padding, i64 causal, i64 queries,
                    i64 rows_per_sequence) {
    i64 row = thread_index() / 32, lane = threadIdx.x % 32;
    if (row >= rows) return;
    const float* values = (const float*)scores.data + row * stride;
    const float* kept = padding.data ? (const float*)padding.data + row / rows_per_sequence * keys : nullptr;
    i64 last_key = causal ? row % queries : keys;
    auto sees = [=](i64 key) { return key <= last_key && (!kept || kept[key] != 0); };
    float max = -INFINITY, total = 0;
    for (i64 key = lane; key < keys; key += 32) if (sees(key)) max = fmaxf(max, values[key]);
    max = warp_max(max);
    for (i64 key = lane; key < keys; key += 32) if (sees(key)) total += expf(values[key] - max);
    float inverse = 1.0f / warp_sum(total);
    for (i64 key = lane; key < keys; key += 32) set(probabilities, row * stride + key, sees(key) ? expf(values[key] - max) * inverse : 0);
}

KERNEL void softmax_backward(Buffer gradient, Buffer probabilities, Buffer result, i64 rows, i64 keys, i64 stride) {
    i64 row = thread_index() / 32, lane = threadIdx.x % 32, start = row * stride;
    if (row >= rows) return;
    const float* values = (const float*)gradient.data + start;
    float mean = 0;
    for (i64 key = lane; key < keys; key += 32) mean += values[key] * get(probabilities, start + key);
    mean = warp_sum(mean);
    for (i64 key = lane; key < keys; key += 32) set(result, start + key, (values[key] - mean) * get(probabilities, start + key));
}
