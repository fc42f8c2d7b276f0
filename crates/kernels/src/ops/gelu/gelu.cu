// The backward kernel is in columns.cu, because it also sums the bias gradient.
// variant: INPUT=BF16 OUTPUT=BF16 LANES=8 TANH=0
// variant: INPUT=F16 OUTPUT=F32 LANES=1 TANH=1
#include "common.cuh"
#include "gelu.cuh"

KERNEL void gelu(Buffer x, Buffer y) {
    i64 index = thread_index() * LANES;
    if (index >= x.len) return;
    float values[LANES];
    load(x, INPUT, index, values);
    UNROLL for (int i = 0; i < LANES; i++) values[i] = gelu_value(values[i]);
    store(y, OUTPUT, index, values);
}
