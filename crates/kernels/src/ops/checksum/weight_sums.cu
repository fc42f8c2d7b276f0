#include "checksum.cuh"
#include "matrix.cuh"

// The matrix is a stack of layers of `rows` each. A thread takes eight columns of `height` rows, which divides a segment.
// `sums` starts as zeros.
KERNEL void weight_sums(Matrix matrix, Buffer sums, i64 height, i64 rows) {
    const i64 runs = (matrix.columns + 7) / 8, bands = (rows + height - 1) / height;
    const i64 layer = thread_index() / runs / bands, top = thread_index() / runs % bands * height;
    const int column = thread_index() % runs * 8;
    if (layer * rows >= matrix.rows) return;
    float signed_sums[8] = {}, squares[8] = {}, values[8];
    for (i64 row = top; row < min(top + height, rows); row++) {
        load_run(matrix, matrix.format, layer * rows + row, column, values);
        const float factor = sign(row);
        UNROLL for (int i = 0; i < 8; i++) {
            signed_sums[i] += factor * values[i];
            squares[i] += values[i] * values[i];
        }
    }
    float* segment = (float*)sums.data + (layer * ((rows + SEGMENT - 1) / SEGMENT) + top / SEGMENT) * 2 * matrix.columns;
    UNROLL for (int i = 0; i < 8; i++) {
        if (column + i >= matrix.columns) break;
        atomicAdd(segment + column + i, signed_sums[i]);
        atomicAdd(segment + matrix.columns + column + i, squares[i]);
    }
}
