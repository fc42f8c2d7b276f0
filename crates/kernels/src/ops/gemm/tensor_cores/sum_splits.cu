// variant: OUTPUT=F32
// variant: OUTPUT=BF16
#include "product.cuh"

// Adds up the parts of a split product, always in the same order. Their rows are padded to a multiple of eight.
KERNEL void sum_splits(const Product p, const View parts) {
    const i64 runs = parts.strides[2] / 8, row = thread_index() / runs, column = thread_index() % runs * 8;
    if (row >= parts.dims[2]) return;
    const int left = parts.dims[3] - column;
    float sums[8] = {};
    for (int split = 0; split < parts.dims[1]; split++) {
        const i64 at = split * parts.strides[1] + row * parts.strides[2] + column;
        float part[8] = {};
        if (left >= 8) load(parts.buffer, F32, at, part);
        else UNROLL for (int i = 0; i < 8; i++) if (i < left) part[i] = get(parts.buffer, at + i);
        UNROLL for (int i = 0; i < 8; i++) sums[i] += part[i];
    }
    finish(p, 0, row, column, sums);
}
