#include "common.cuh"

// The twin of `Arithmetic` in mod.rs.
enum Arithmetic : i64 { ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, SQUARE_ROOT, COPY, SWISH };
static_assert(sizeof(Arithmetic) == 8 && ADD == 0 && SUBTRACT == 1 && MULTIPLY == 2 && DIVIDE == 3 && MAXIMUM == 4 &&
     SQUARE_ROOT == 5 && COPY == 6 && SWISH == 7);

INLINE float apply(Arithmetic arithmetic, float a, float b) {
    switch (arithmetic) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    case MAXIMUM: return a < b ? b : a;
    case SQUARE_ROOT: return sqrtf(a);
    case SWISH: return a / (1 + expf(-a * b));
    default: return a;
    }
}

// A block takes up to `span` columns of one row. If `b` is absent, `number` stands for it.
KERNEL void strided(View a, View b, View result, Arithmetic arithmetic, i64 span, float number) {
    const u32 columns = result.dims[3], rows = result.dims[2], spans = (columns + (u32)span - 1) / (u32)span;
    const u32 line = blockIdx.x / spans, first = blockIdx.x % spans * (u32)span;
    const i64 a_start = offset(a, line / rows, line % rows, 0), b_start = offset(b, line / rows, line % rows, 0);
    const i64 start = offset(result, line / rows, line % rows, 0);
    for (i64 column = first + threadIdx.x; column < min(first + span, (i64)columns); column += blockDim.x) {
        const float right = b.buffer.data ? get(b.buffer, b_start + column * b.strides[3]) : number;
        const float value = apply(arithmetic, get(a.buffer, a_start + column * a.strides[3]), right);
        set(result.buffer, start + column * result.strides[3], value);
    }
}
