// variant: INPUT=BF16 OUTPUT=BF16
// variant: INPUT=F32 OUTPUT=F16
#include "forward_batch.cuh"

// A warp takes `each` heads of one token, which share their sines.
KERNEL void rotate(Layer layer, Buffer qkv, Buffer query_gain, Buffer key_gain, Buffer frequencies, Buffer queries,
                   i64 stride, i64 apart, i64 each, float eps, float magnitude) {
    let_next_kernel_start();
    const int query_heads = layer.query_heads, turning = query_heads + layer.key_heads, heads = turning + layer.key_heads;
    const u32 warps_each = (heads + (u32)each - 1) / (u32)each, warp = thread_index() / 32, token = warp / warps_each;
    if (token >= layer.tokens) return;
    const int begin = warp % warps_each * each, end = min(begin + (int)each, heads), lane = threadIdx.x % 32, dim = layer.dim;
    const Place place = layer.place(token);
    const Buffer cache = layer.cached(place, 0, OUTPUT);
    const i64 slot = layer.slot(place, place.position);
    auto read = [&](i64 index) {
        float value[1];
        load(qkv, INPUT, index, value);
        return value[0];
    };

    // Two pairs at a time, so that a head of 128 is one round of loads.
    for (int first = lane; first - lane < dim / 2; first += 64) {
        float sines[2], cosines[2], query_gains[4], key_gains[4];
        int columns[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const int pair = min(first + i / 2 * 32, dim / 2 - 1);
            columns[i] = pair * stride + i % 2 * apart;
            query_gains[i] = query_gain.data ? ((const float*)query_gain.data)[columns[i]] : 1;
            key_gains[i] = key_gain.data ? ((const float*)key_gain.data)[columns[i]] : 1;
            if (i % 2 == 0) sincosf(place.position * ((const float*)frequencies.data)[pair], &sines[i / 2], &cosines[i / 2]);
        }
        wait_for_earlier_kernels();
        for (int head = begin; head < end; head++) {
            const bool is_query = head < query_heads;
            const i64 from = ((i64)token * heads + head) * dim;
            float values[4], squares = 0;
            UNROLL for (int i = 0; i < 4; i++) values[i] = first + i / 2 * 32 < dim / 2 ? read(from + columns[i]) : 0;
            if (head < turning) {
                if (dim <= 128) UNROLL for (int i = 0; i < 4; i++) squares += values[i] * values[i];
                else for (int column = lane; column < dim; column += 32) squares += read(from + column) * read(from + column);
                const float scale = (query_gain.data ? rsqrtf(warp_sum(squares) / dim + eps) : 1) * magnitude;
                UNROLL for (int i = 0; i < 4; i++) values[i] = values[i] * scale * (is_query ? query_gains[i] : key_gains[i]);
                UNROLL for (int i = 0; i < 2; i++) {
                    const float x = values[2 * i], y = values[2 * i + 1];
                    values[2 * i] = x * cosines[i] - y * sines[i], values[2 * i + 1] = y * cosines[i] + x * sines[i];
                }
            }
            const Buffer target = {is_query ? queries.data : cache.data, 0, (Element)OUTPUT};
            const i64 to = is_query ? ((i64)token * query_heads + head) * dim : (head - query_heads) * cache.len + slot * dim;
            UNROLL for (int i = 0; i < 4; i++)
                if (first + i / 2 * 32 < dim / 2) set(target, to + columns[i], values[i]);
        }
    }
}

// A warp takes a row.
KERNEL void mask_future(Buffer scores, i64 queries, i64 keys, i64 pitch) {
    i64 row = thread_index() / 32;
    if (row * pitch >= scores.len) return;
    for (i64 key = keys - queries + row % queries + 1 + threadIdx.x % 32; key < keys; key += 32) set(scores, row * pitch + key, -INFINITY);
}
