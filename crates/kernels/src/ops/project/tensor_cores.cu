// Up to 32 tokens times a weight matrix in its stored form, on `mma.sync`.
//
// A block takes a few tiles of rows, and its warps take turns at their steps. Each warp keeps `DEPTH` steps of weights
// on their way to shared memory. They do not depend on the kernel before this one, so the first arrive while it ends.
// If they are `ROUTED`, each token is a visit to an expert, and has blocks of its own.
// variant: ELEMENT=BF16 FORMAT=BF16 TOKEN_TILES=1 UNITS=1 WARPS=8 DEPTH=5 STAGED=1 ROUTED=0
// variant: ELEMENT=BF16 FORMAT=NF4 TOKEN_TILES=1 UNITS=4 WARPS=8 DEPTH=2 STAGED=1 ROUTED=0
// variant: ELEMENT=BF16 FORMAT=INT8 TOKEN_TILES=1 UNITS=2 WARPS=8 DEPTH=4 STAGED=1 ROUTED=0
// variant: ELEMENT=F16 FORMAT=FP4 TOKEN_TILES=1 UNITS=1 WARPS=1 DEPTH=8 STAGED=0 ROUTED=0
// variant: ELEMENT=F16 FORMAT=F32 TOKEN_TILES=2 UNITS=2 WARPS=16 DEPTH=0 STAGED=0 ROUTED=0
// variant: ELEMENT=BF16 FORMAT=records(4,0,UNSIGNED,SIX_BITS) TOKEN_TILES=1 UNITS=4 WARPS=8 DEPTH=4 STAGED=1 ROUTED=1
// variant: ELEMENT=BF16 FORMAT=records(8,0,E4M3,FLOATS) TOKEN_TILES=1 UNITS=4 WARPS=8 DEPTH=2 STAGED=1 ROUTED=0
// variant: ELEMENT=F32 FORMAT=records(4,0,TABLE,SIGNED_BYTES) TOKEN_TILES=1 UNITS=4 WARPS=3 DEPTH=8 STAGED=0 ROUTED=0
// variant: ELEMENT=F32 FORMAT=BF16 TOKEN_TILES=1 UNITS=1 WARPS=8 DEPTH=4 STAGED=1 ROUTED=0
#include "share.cuh"

constexpr int THREADS = 32 * WARPS, MAX_TILES = 16;

// The twin of the size in tensor_cores.rs. After it come the input if it is `STAGED`, the residual, and each warp's sums.
struct Shared {
    PairTable table;
    float squares[8][16], row_scales[MAX_TILES * 16];
    Stage stages[WARPS * DEPTH + (DEPTH == 0)];
};

extern __shared__ __align__(128) Shared shared[];

// Leaves the input times the gain in `staged`, and each warp's sums of squares.
INLINE void normalise(const Operands& p, Value* staged) {
    int columns = p.weights[0].columns;
    #pragma unroll 1
    for (int token = 0; token < (int)p.tokens; token++) {
        float sum = 0;
        #pragma unroll 1
        for (int column = 8 * threadIdx.x; column < columns; column += 8 * THREADS) {
            float values[8], gains[8];
            load(p.x, F32, token * columns + column, values);
            load(p.gain, F32, column, gains);
            UNROLL for (int i = 0; i < 8; i++) sum += values[i] * values[i], values[i] *= gains[i];
            store({(char*)staged, 0, (Element)ELEMENT}, ELEMENT, token * columns + column, values);
        }
        sum = warp_sum(sum);
        if (threadIdx.x % 32 == 0) shared->squares[token][threadIdx.x / 32] = sum;
    }
}

// Calls `visit(index, token, tile, line)` for this thread's share of the block's outputs.
template <typename Visit> INLINE void for_each_output(const Operands& p, const Slab& slab, Visit visit) {
    const int line = threadIdx.x % 16, tokens = p.tokens;
    if (line % 8 >= slab.lines || p.gated && line >= 8) return;
    #pragma unroll 1
    for (u32 slot = threadIdx.x / 16; slot < slab.tiles * tokens; slot += THREADS / 16) {
        int tile = tokens == 1 ? slot : slot / tokens;
        if (slab.row(tile, line) < slab.end) visit(16 * slot + line, slot - tile * tokens, tile, line);
    }
}

INLINE void multiply(float (&sums)[TOKEN_TILES][4], const Share (&shares)[2], const Value* const (&inputs)[TOKEN_TILES], int step) {
    UNROLL for (int unit = 0; unit < UNITS; unit++) {
        u32 a[8][2];
        UNROLL for (int i = 0; i < 16; i++) a[i / 2][i % 2] = shares[i % 2].pair(unit, i / 2, shared->table);
        UNROLL for (int t = 0; t < TOKEN_TILES; t++) {
            float unscaled[4] = {};
            UNROLL for (int run = 0; run < 2; run++)
                multiply_run(NIBBLES ? unscaled : sums[t], a + 4 * run, inputs[t] + step * STEP + unit * UNIT + run_column(run));
            if (NIBBLES) UNROLL for (int i = 0; i < 4; i++) sums[t][i] += unscaled[i] * __uint_as_float(shares[i / 2].scales.at[unit]);
        }
    }
}

INLINE void multiply(float (&sums)[TOKEN_TILES][4], const Line (&lines)[2], const Value* const (&inputs)[TOKEN_TILES], int step) {
    UNROLL for (int run = 0; run < RUNS; run++) {
        u32 a[4][2];
        unpack_run(lines, run, (const float*)&shared->table, a);
        UNROLL for (int t = 0; t < TOKEN_TILES; t++) multiply_run(sums[t], a, inputs[t] + step * RECORD + Line::column(run));
    }
}

// The input and the weights of one visit. `fan_out` visits in a row have the same input.
INLINE Operands operands_of(u32 visit, Operands p, const Buffer& choices, u32 fan_out) {
    wait_for_earlier_kernels();
    const i64 first = ((const u32*)choices.data)[visit] * p.weights[0].rows;
    p.weights[0].first += first, p.weights[1].first += first;
    p.x.data += visit / fan_out * p.weights[0].columns * sizeof(Value), p.tokens = 1;
    return p;
}

KERNEL void __launch_bounds__(THREADS, TOKEN_TILES == 1 ? 2 : 1) project(const Operands whole, i64 lines, Buffer choices, i64 fan_out) {
    let_next_kernel_start();
    const u32 blocks = ROUTED ? gridDim.x / (u32)whole.tokens : gridDim.x, visit = ROUTED ? blockIdx.x / blocks : 0;
    const Slab slab(whole, lines, blockIdx.x - visit * blocks, blocks);
    const Operands p = ROUTED ? operands_of(visit, whole, choices, fan_out) : whole;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, tokens = p.tokens, columns = p.weights[0].columns;
    const int outputs = 16 * slab.tiles * tokens;
    Stage* const ring = shared->stages + warp * DEPTH;
    Value* const staged = (Value*)(shared + 1);
    float *const added = (float*)(staged + (STAGED ? tokens * columns : 0)), *const warp_sums = added + outputs;

    Fetcher fetcher(p, slab);
    UNROLL for (int stage = 0; stage < DEPTH; stage++) fetcher.refill(ring[stage], slab);
    if (p.gain.data && 8 * thread_index() < columns) prefetch(p.gain.data + 32 * thread_index());
    if (NIBBLES) shared->table.fill(p.weights[0].table);
    if (REPACKED && LAYOUT.meaning == TABLE && threadIdx.x < 16) ((float*)&shared->table)[threadIdx.x] = p.weights[0].table[threadIdx.x];
    if (BYTES) for (int index = threadIdx.x; index < 16 * slab.tiles; index += THREADS) {
        const Matrix& matrix = p.weights[0];
        const float* scales = index % 16 < 8 ? matrix.scales + matrix.first : p.weights[1].scales + p.weights[1].first;
        shared->row_scales[index] = scales[min(slab.row(index / 16, index % 16), slab.end - 1)];
    }
    wait_for_earlier_kernels();

    if (p.residual.data) for_each_output(p, slab, [&](int index, int token, int tile, int line) {
        const float* source = (const float*)p.residual.data + token * p.weights[0].rows + slab.row(tile, line);
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(added + index)), "l"(source));
    });
    if (STAGED && p.gain.data) {
        normalise(p, staged);
    } else if (STAGED) {
        #pragma unroll 1
        for (int at = VALUES_PER_COPY * threadIdx.x; at < tokens * columns; at += VALUES_PER_COPY * THREADS)
            copy_async(staged + at, (const Value*)p.x.data + at, true);
        asm volatile("cp.async.wait_all;" ::: "memory");
    }
    __syncthreads();

    const Value* inputs[TOKEN_TILES];
    UNROLL for (int t = 0; t < TOKEN_TILES; t++) inputs[t] = (STAGED ? staged : (const Value*)p.x.data) + min(8 * t + lane / 4, tokens - 1) * columns;
    Stage* stage = ring;
    #pragma unroll 1
    for (Cursor at; at.tile < slab.tiles;) {
        float sums[TOKEN_TILES][4] = {}, *own = warp_sums + warp * outputs + 16 * at.tile * tokens;
        do {
            Either<REPACKED, Line, Share>::Type shares[2];
            if constexpr (DEPTH > 0) {
                asm volatile("cp.async.wait_group %0;" ::"n"(DEPTH - 1) : "memory");
                __syncwarp();
                UNROLL for (int half = 0; half < 2; half++) read(shares[half], *stage, half);
                __syncwarp();
                fetcher.refill(*stage, slab);
                stage = stage + 1 == ring + DEPTH ? ring : stage + 1;
            } else UNROLL for (int half = 0; half < 2; half++) {
                ((Share*)shares)[half].unpack(p.weights[half], min(slab.row(at.tile, 8 * half + lane / 4), slab.end - 1), at.step * STEP);
            }
            multiply(sums, shares, inputs, at.step);
        } while (!at.advance(slab));
        UNROLL for (int i = 0; i < 4 * TOKEN_TILES; i++) {
            int token = i / 4 * 8 + lane % 4 * 2 + i % 2;
            if (token < tokens) own[16 * token + lane / 4 + i / 2 % 2 * 8] = sums[i / 4][i % 4];
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();

    for_each_output(p, slab, [&](int index, int token, int tile, int line) {
        float product = 0, up = 0, square = 0;
        UNROLL for (int other = 0; other < WARPS; other++) {
            product += warp_sums[other * outputs + index], up += warp_sums[other * outputs + (index | 8)];
            if (STAGED) square += shared->squares[token][other];
        }
        if (BYTES) product *= shared->row_scales[16 * tile + line], up *= shared->row_scales[16 * tile + (line | 8)];
        float scale = STAGED && p.gain.data ? rsqrtf(square * fast_inverse(columns) + (float)p.eps) : 1;
        whole.finish(visit + token, slab.row(tile, line), product * scale, up * scale, p.residual.data ? added[index] : 0);
    });
}
