// variant: INPUT=BF16 OUTPUT=BF16 LANES=8
// variant: INPUT=F32 OUTPUT=F16 LANES=1
#include "common.cuh"

// A block takes a row. Its first `HELD` runs stay in each thread's registers, which saves a second wait for memory.
KERNEL void __launch_bounds__(256) rms_norm(Buffer x, Buffer gain, Buffer y, float eps) {
    constexpr int HELD = 3, RUN = 256 * LANES;
    __shared__ float scratch[32][1];
    let_next_kernel_start();
    const int width = gain.len, first = threadIdx.x * LANES;
    const i64 start = (i64)blockIdx.x * width;
    float held[HELD][LANES] = {}, held_gains[HELD][LANES], values[LANES], gains[LANES], squares[1] = {};
    UNROLL for (int run = 0; run < HELD; run++) if (first + run * RUN < width) load(gain, F32, first + run * RUN, held_gains[run]);
    wait_for_earlier_kernels();
    UNROLL for (int run = 0; run < HELD; run++) if (first + run * RUN < width) load(x, F32, start + first + run * RUN, held[run]);
    UNROLL for (int run = 0; run < HELD; run++) UNROLL for (int i = 0; i < LANES; i++) squares[0] += held[run][i] * held[run][i];
    for (int column = first + HELD * RUN; column < width; column += RUN) {
        load(x, F32, start + column, values);
        UNROLL for (int i = 0; i < LANES; i++) squares[0] += values[i] * values[i];
    }
    block_sum(squares, scratch);
    const float scale = rsqrtf(squares[0] / width + eps);
    auto finish = [&](int column, float (&values)[LANES], const float (&gains)[LANES]) {
        UNROLL for (int i = 0; i < LANES; i++) values[i] = values[i] * scale * gains[i];
        store(y, OUTPUT, start + column, values);
    };
    UNROLL for (int run = 0; run < HELD; run++) if (first + run * RUN < width) finish(first + run * RUN, held[run], held_gains[run]);
    for (int column = first + HELD * RUN; column < width; column += RUN) {
        load(x, F32, start + column, values);
        load(gain, F32, column, gains);
        finish(column, values, gains);
    }
}

KERNEL void swiglu(Buffer both, Buffer y, i64 width) {
    let_next_kernel_start();
    i64 index = thread_index() * LANES, start = index + index / width * width;
    // Keeps the division ahead of the wait.
    asm volatile("" : "+l"(start));
    wait_for_earlier_kernels();
    if (index >= y.len) return;
    float gates[LANES], ups[LANES];
    load(both, INPUT, start, gates);
    load(both, INPUT, start + width, ups);
    UNROLL for (int i = 0; i < LANES; i++) gates[i] = (OUTPUT == F32 ? silu(gates[i]) : fast_silu(gates[i])) * ups[i];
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
