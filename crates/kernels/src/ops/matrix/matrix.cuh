// Reads weight matrices in their stored form.
#pragma once
#include "common.cuh"

typedef unsigned char u8;

// The twins of `Format` and `Raw`. The plain types have the numbers of `Element`.
enum Format : i64 { INT8 = 3, NF4, FP4, Q8_0, Q4_K, Q6_K };
static_assert(sizeof(Format) == 8 && F32 == 0 && BF16 == 1 && F16 == 2 && INT8 == 3 && NF4 == 4 && FP4 == 5 &&
     Q8_0 == 6 && Q4_K == 7 && Q6_K == 8);

struct Matrix {
    const u8* codes;
    const float *scales, *table;
    i64 first, rows, columns, row_bytes, format;
    INLINE const u8* row(i64 index) const { return codes + (first + index) * row_bytes; }
    INLINE const float* block_scale(i64 index, int column) const { return scales + ((first + index) * columns + column >> 6); }
};
TWIN(Matrix, 64, AT(codes, 0) && AT(scales, 8) && AT(table, 16) && AT(first, 24) && AT(rows, 32) && AT(columns, 40) &&
     AT(row_bytes, 48) && AT(format, 56));

// Eight values of a row of `columns`, from a multiple of 8 on. Those past the row's end are zero.
INLINE void load_run(const Buffer& buffer, i64 row, int columns, int column, float (&values)[8]) {
    if (columns % 8 == 0) return load(buffer, buffer.element, row * columns + column, values);
    UNROLL for (int i = 0; i < 8; i++) values[i] = column + i < columns ? get(buffer, row * columns + column + i) : 0;
}

INLINE float half_at(const u8* bytes) { return unpack(F16, *(const u16*)bytes).x; }

// ggml's blocks are aligned to two bytes only.
INLINE u64 eight_bytes(const u8* bytes) {
    const u16* pairs = (const u16*)bytes;
    return pairs[0] | (u32)pairs[1] << 16 | (u64)(pairs[2] | (u32)pairs[3] << 16) << 32;
}

// As above, from a matrix. Hot kernels pass a constant `format`.
INLINE void load_run(const Matrix& matrix, i64 format, i64 row, int column, float (&values)[8]) {
    const u8* bytes = matrix.row(row);
    int columns = matrix.columns, at = column & 255;
    if (format < INT8) {
        load_run({(char*)matrix.codes, 0, (Element)format}, matrix.first + row, columns, column, values);
    } else if (format == INT8) {
        float scale = matrix.scales[matrix.first + row];
        UNROLL for (int i = 0; i < 8; i++) values[i] = column + i < columns ? (signed char)bytes[column + i] * scale : 0;
    } else if (format <= FP4) {
        u32 codes = *(const u32*)(bytes + column / 2);
        float scale = *matrix.block_scale(row, column);
        UNROLL for (int i = 0; i < 8; i++) values[i] = matrix.table[codes >> 4 * (i ^ 1) & 15] * scale;
    } else if (format == Q8_0) {
        const u8* block = bytes + (column >> 5) * 34;
        u64 codes = eight_bytes(block + 2 + at % 32);
        UNROLL for (int i = 0; i < 8; i++) values[i] = (signed char)(codes >> 8 * i) * half_at(block);
    } else if (format == Q4_K) {
        const u8* block = bytes + (column >> 8) * 144;
        uint4 head = *(const uint4*)block;
        int group = at / 32, shift = group % 4 * 8;
        auto six_bits = [&](u32 first, u32 rest) { return group < 4 ? first >> shift & 63 : rest >> shift & 15 | first >> shift + 2 & 48; };
        float2 factors = unpack(F16, head.x);
        float scale = factors.x * six_bits(head.y, head.w), minimum = factors.y * six_bits(head.z, head.w >> 4);
        u64 codes = *(const u64*)(block + 16 + group / 2 * 32 + at % 32) >> group % 2 * 4;
        UNROLL for (int i = 0; i < 8; i++) values[i] = ((u32)(codes >> 8 * i) & 15) * scale - minimum;
    } else {
        const u8* block = bytes + (column >> 8) * 210;
        u64 low = eight_bytes(block + at / 128 * 64 + at % 64) >> at % 128 / 64 * 4;
        u64 high = eight_bytes(block + 128 + at / 128 * 32 + at % 32) >> at % 128 / 32 * 2;
        u64 codes = low & 0x0f0f0f0f0f0f0f0full | (high & 0x0303030303030303ull) << 4;
        float scale = half_at(block + 208) * (signed char)block[192 + at / 16];
        UNROLL for (int i = 0; i < 8; i++) values[i] = ((int)(codes >> 8 * i & 63) - 32) * scale;
    }
}
