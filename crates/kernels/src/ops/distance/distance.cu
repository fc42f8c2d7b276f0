#include "common.cuh"

constexpr float EPSILON = 1e-10f;

// A warp takes a row.
KERNEL void feature_distance(Buffer first, Buffer second, Buffer weights, Buffer terms, Buffer grads, i64 each, i64 images, float scale) {
    i64 row = thread_index() / 32, start = row * weights.len;
    if (row >= terms.len) return;
    int lane = threadIdx.x % 32, width = weights.len;
    auto a = [&](int i) { return relu(get(first, start + i)); };
    auto b = [&](int i) { return relu(get(second, start + i)); };
    float squares = 0, other_squares = 0, total = 0, along = 0, share = 1.0f / each;
    for (int i = lane; i < width; i += 32) squares += a(i) * a(i), other_squares += b(i) * b(i);
    float norm = sqrtf(warp_sum(squares)), inverse = 1 / (norm + EPSILON);
    float other_inverse = 1 / (sqrtf(warp_sum(other_squares)) + EPSILON);
    // Not fused, so that equal features are at a distance of exactly zero.
    auto difference = [&](int i) { return __fmul_rn(a(i), inverse) - __fmul_rn(b(i), other_inverse); };
    auto pull = [&](int i) { return share * ((const float*)weights.data)[i] * difference(i); };
    for (int i = lane; i < width; i += 32) total += pull(i) * difference(i), along += pull(i) * a(i);
    total = warp_sum(total), along = warp_sum(along) * inverse / norm;
    if (lane == 0) ((float*)terms.data)[row % each * images + row / each] = total;
    if (!grads.data) return;
    for (int i = lane; i < width; i += 32) set(grads, start + i, a(i) > 0 ? 2 * scale * inverse * (pull(i) - a(i) * along) : 0);
}
