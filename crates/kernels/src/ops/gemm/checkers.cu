// Kernels that check matrix products. None of them calls a library.
#include "common.cuh"

// The twin of `Periodic` in periodic.rs.
struct Periodic {
    Buffer table;
    i64 periods[2], strides[2], shifts[2];
};
TWIN(Periodic, 72, AT(table, 0) && AT(periods, 24) && AT(strides, 40) && AT(shifts, 56));

// One row of a periodic pattern.
struct PeriodicRow {
    i64 start, stride;
    u32 shift, period;
    INLINE PeriodicRow(const Periodic& p, i64 matrix, i64 row)
        : start((row + matrix * p.shifts[0]) % p.periods[0] * p.strides[0]), stride(p.strides[1]),
          shift(matrix * p.shifts[1] % p.periods[1]), period(p.periods[1]) {}
    INLINE i64 index(u32 column) const { return start + (column + shift) % period * stride; }
};

// A warp takes a row. Returns false for the warps past the last one.
INLINE bool take_row(const View& view, i64& matrix, i64& row) {
    i64 line = thread_index() / 32;
    matrix = line / view.dims[2], row = line % view.dims[2];
    return matrix < view.dims[0] * view.dims[1];
}

KERNEL void fill_periodic(View target, Periodic pattern) {
    i64 matrix, row;
    if (!take_row(target, matrix, row)) return;
    PeriodicRow source(pattern, matrix, row);
    i64 start = offset(target, matrix, row, 0);
    for (i64 column = threadIdx.x % 32; column < target.dims[3]; column += 32)
        set(target.buffer, start + column, get(pattern.table, source.index(column)));
}

KERNEL void compare_periodic(View got, Periodic expected, Periodic tolerance, Buffer result) {
    i64 matrix, row;
    if (!take_row(got, matrix, row)) return;
    PeriodicRow source(expected, matrix, row);
    i64 start = offset(got, matrix, row, 0);
    float worst = 0;
    for (i64 column = threadIdx.x % 32; column < got.dims[3]; column += 32) {
        float value = get(got.buffer, start + column), wanted = get(expected.table, source.index(column));
        if ((value != value) != (wanted != wanted)) worst = INFINITY;
        worst = fmaxf(worst, fabsf(value - wanted) / get(tolerance.table, source.index(column)));
    }
    worst = warp_max(worst);
    // Non-negative floats sort as their bits do.
    if (threadIdx.x % 32 == 0) atomicMax((u32*)result.data, __float_as_uint(worst));
}

KERNEL void scale(View target, float factor) {
    i64 matrix, row;
    if (!take_row(target, matrix, row)) return;
    i64 start = offset(target, matrix, row, 0);
    for (i64 column = threadIdx.x % 32; column < target.dims[3]; column += 32)
        set(target.buffer, start + column, factor * get(target.buffer, start + column));
}

// One warp.
KERNEL void flip(Buffer row, i64 column) {
    float largest = 0;
    for (i64 index = threadIdx.x; index < row.len; index += 32) largest = fmaxf(largest, fabsf(get(row, index)));
    largest = warp_max(largest);
    if (threadIdx.x == 0) set(row, column, get(row, column) + 4 * largest);
}
