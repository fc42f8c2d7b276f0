#include "common.cuh"

// A block takes a row, and a thread takes a pair of values that are half a head apart.
KERNEL void rotate_heads(Buffer x, Buffer turns, Buffer y, i64 width, i64 tokens, i64 head) {
    const u32 half = head / 2, pairs = width / 2;
    const float* turn = (const float*)turns.data + blockIdx.x % tokens * head;
    for (u32 pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
        u32 within = pair % half;
        i64 first = blockIdx.x * width + 2 * (pair - within) + within;
        float a = get(x, first), b = get(x, first + half), cosine = turn[within], sine = turn[half + within];
        bool is_value = pair >= pairs / 3 * 2;
        set(y, first, is_value ? a : a * cosine - b * sine);
        set(y, first + half, is_value ? b : b * cosine + a * sine);
    }
}
