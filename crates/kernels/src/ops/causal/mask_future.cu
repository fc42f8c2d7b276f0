#include "common.cuh"

// A warp takes a row.
KERNEL void mask_future(Buffer scores, i64 queries, i64 keys, i64 pitch) {
    i64 row = thread_index() / 32;
    if (row * pitch >= scores.len) return;
    for (i64 key = keys - queries + row % queries + 1 + threadIdx.x % 32; key < keys; key += 32) set(scores, row * pitch + key, -INFINITY);
}
