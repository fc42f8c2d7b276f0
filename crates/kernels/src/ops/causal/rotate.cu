#include "forward_batch.cuh"

// A warp takes one head of one token.
KERNEL void rotate(Layer layer, Buffer qkv, Buffer query_gain, Buffer key_gain, Buffer frequencies, Buffer queries,
                   i64 stride, i64 apart, float eps, float magnitude) {
    let_next_kernel_start();
    u32 heads = layer.query_heads + 2 * layer.key_heads, index = thread_index() / 32, token = index / heads;
    if (token >= layer.tokens) return;
    int head = index % heads - layer.query_heads, lane = threadIdx.x % 32, dim = layer.dim;
    const Place place = layer.place(token);
    const int position = place.position;
    Buffer target = head < 0 ? queries : layer.cached(place, head, queries.element);
    i64 from = (i64)index * dim, to = (head < 0 ? (token + 1) * layer.query_heads + head : layer.slot(place, position)) * dim;
    const float* gain = (const float*)(head < 0 ? query_gain.data : key_gain.data);
    bool turns = head < layer.key_heads, normed = turns && gain;

    // Two pairs at a time, so that a head of 128 is one round of loads.
    for (int first = 0; first < dim / 2; first += 64) {
        float sines[2] = {}, cosines[2] = {1, 1}, gains[2][2] = {{1, 1}, {1, 1}}, values[2][2], squares = 0;
        UNROLL for (int i = 0; i < 2; i++) {
            int pair = min(first + 32 * i + lane, dim / 2 - 1);
            if (normed) gains[i][0] = gain[pair * stride], gains[i][1] = gain[pair * stride + apart];
            if (turns) sincosf(position * ((const float*)frequencies.data)[pair], &sines[i], &cosines[i]);
        }
        wait_for_earlier_kernels();
        UNROLL for (int i = 0; i < 4; i++) {
            int pair = first + i / 2 * 32 + lane;
            values[i / 2][i % 2] = pair < dim / 2 ? get(qkv, from + pair * stride + i % 2 * apart) : 0;
            if (dim <= 128) squares += values[i / 2][i % 2] * values[i / 2][i % 2];
        }
        if (dim > 128) for (int column = lane; column < dim; column += 32) squares += get(qkv, from + column) * get(qkv, from + column);
        float scale = (normed ? rsqrtf(warp_sum(squares) / dim + eps) : 1) * (turns ? magnitude : 1);
        UNROLL for (int i = 0; i < 2; i++) {
            int pair = first + 32 * i + lane;
            if (pair >= dim / 2) break;
            float x = values[i][0] * scale * gains[i][0], y = values[i][1] * scale * gains[i][1];
            set(target, to + pair * stride, x * cosines[i] - y * sines[i]);
            set(target, to + pair * stride + apart, y * cosines[i] + x * sines[i]);
        }
    }
}

// A warp takes a row.
KERNEL void mask_future(Buffer scores, i64 queries, i64 keys, i64 pitch) {
    i64 row = thread_index() / 32;
    if (row * pitch >= scores.len) return;
    for (i64 key = keys - queries + row % queries + 1 + threadIdx.x % 32; key < keys; key += 32) set(scores, row * pitch + key, -INFINITY);
}
