// Reads weight matrices in their stored form, or as records.
#pragma once
#include "record.cuh"

// The twins of `Format` and `Raw`. The plain types have the numbers of `Element`.
enum Format : i64 { INT8 = 3, NF4, FP4 };
static_assert(F32 == 0 && BF16 == 1 && F16 == 2 && INT8 == 3 && NF4 == 4 && FP4 == 5);

struct Matrix {
    const u8* codes;
    const float *scales, *table;
    i64 first, rows, columns, row_bytes, format, unused;
    INLINE const u8* row(i64 index) const { return codes + (first + index) * row_bytes; }
    INLINE const float* block_scale(i64 index, int column) const { return scales + ((first + index) * columns + column >> 6); }
};
TWIN(Matrix, 72, AT(codes, 0) && AT(scales, 8) && AT(table, 16) && AT(first, 24) && AT(rows, 32) && AT(columns, 40) &&
     AT(row_bytes, 48) && AT(format, 56));

// Eight values of a row of `columns`, from a multiple of 8 on. Those past the row's end are zero.
INLINE void load_run(const Buffer& buffer, i64 row, int columns, int column, float (&values)[8]) {
    if (columns % 8 == 0) return load(buffer, buffer.element, row * columns + column, values);
    UNROLL for (int i = 0; i < 8; i++) values[i] = column + i < columns ? get(buffer, row * columns + column + i) : 0;
}

// As above, from a matrix. Hot kernels pass a constant `format`.
INLINE void load_run(const Matrix& matrix, i64 format, i64 row, int column, float (&values)[8]) {
    const u8* bytes = matrix.row(row);
    int columns = matrix.columns;
    if (format < INT8) {
        load_run({(char*)matrix.codes, 0, (Element)format}, matrix.first + row, columns, column, values);
    } else if (format == INT8) {
        float scale = matrix.scales[matrix.first + row];
        UNROLL for (int i = 0; i < 8; i++) values[i] = column + i < columns ? (signed char)bytes[column + i] * scale : 0;
    } else if (format <= FP4) {
        u32 codes = *(const u32*)(bytes + column / 2);
        float scale = *matrix.block_scale(row, column);
        UNROLL for (int i = 0; i < 8; i++) values[i] = matrix.table[codes >> 4 * (i ^ 1) & 15] * scale;
    } else {
        Record(format).load_run(bytes, matrix.table, column, values);
    }
}
