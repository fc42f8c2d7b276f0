// `FORMAT` is that of the records, or 0 for any other.
// variant: FORMAT=0
// variant: FORMAT=records(4,2,CENTRED,SIGNED_BYTES)
#include "matrix.cuh"

// A thread takes eight values.
KERNEL void unpack_rows(Matrix matrix, Buffer chosen, Buffer result, i64 count) {
    i64 runs = (matrix.columns + 7) / 8, index = thread_index() / runs;
    if (index >= count) return;
    int column = (thread_index() - index * runs) * 8;
    float values[8];
    load_run(matrix, FORMAT != 0 ? FORMAT : matrix.format, chosen.data ? min((i64)((const u32*)chosen.data)[index], matrix.rows - 1) : index, column, values);
    if (matrix.columns % 8 == 0) return store(result, result.element, index * matrix.columns + column, values);
    UNROLL for (int i = 0; i < 8; i++) if (column + i < matrix.columns) set(result, index * matrix.columns + column + i, values[i]);
}
