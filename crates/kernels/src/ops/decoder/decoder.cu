// variant: INPUT=BF16 OUTPUT=BF16 LANES=8
// variant: INPUT=F32 OUTPUT=F16 LANES=1
#include "common.cuh"

// A block takes a row.
KERNEL void rms_norm(Buffer x, Buffer gain, Buffer y, float eps) {
    __shared__ float scratch[32][1];
    let_next_kernel_start();
    // The weights have pushed the gain out of L2 since the last pass.
    for (int column = 32 * threadIdx.x; column < gain.len; column += 32 * blockDim.x) prefetch((const float*)gain.data + column);
    wait_for_earlier_kernels();
    i64 start = blockIdx.x * gain.len;
    float squares[1] = {}, values[LANES], gains[LANES];
    #pragma unroll 4
    for (int column = threadIdx.x * LANES; column < gain.len; column += blockDim.x * LANES) {
        load(x, F32, start + column, values);
        UNROLL for (int i = 0; i < LANES; i++) squares[0] += values[i] * values[i];
    }
    block_sum(squares, scratch);
    float scale = rsqrtf(squares[0] / gain.len + eps);
    #pragma unroll 4
    for (int column = threadIdx.x * LANES; column < gain.len; column += blockDim.x * LANES) {
        load(x, F32, start + column, values);
        load(gain, F32, column, gains);
        UNROLL for (int i = 0; i < LANES; i++) values[i] = values[i] * scale * gains[i];
        store(y, OUTPUT, start + column, values);
    }
}

KERNEL void swiglu(Buffer both, Buffer y, i64 width) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    i64 index = thread_index() * LANES, start = index + index / width * width;
    if (index >= y.len) return;
    float gates[LANES], ups[LANES];
    load(both, INPUT, start, gates);
    load(both, INPUT, start + width, ups);
    UNROLL for (int i = 0; i < LANES; i++) gates[i] = silu(gates[i]) * ups[i];
    store(y, OUTPUT, index, gates);
}

KERNEL void add_rows(Buffer target, Buffer source, Buffer rows, Buffer shares, i64 width) {
    i64 index = thread_index() * LANES, row = index / width;
    if (index >= source.len) return;
    i64 start = ((const u32*)rows.data)[row] * width + index % width;
    if (start >= target.len) return;
    float sums[LANES], values[LANES];
    load(target, F32, start, sums);
    load(source, F32, index, values);
    UNROLL for (int i = 0; i < LANES; i++) sums[i] += get(shares, row) * values[i];
    store(target, F32, start, sums);
}
