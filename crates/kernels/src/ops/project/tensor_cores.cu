// Up to 32 tokens times a weight matrix in its stored form, on `mma.sync`.
//
// Sixteen rows of weights are the left operand, so a tile with a gate is eight rows of each matrix. The order of a sum's
// terms is free, so a lane loads neighbouring bytes of its rows and the same columns of its token, with no shuffle
// between. Weights do not depend on the kernel before this one, and are on their way to the L2 cache while it ends.
// variant: ELEMENT=BF16 FORMAT=BF16 TOKEN_TILES=1 UNITS=2
// variant: ELEMENT=BF16 FORMAT=NF4 TOKEN_TILES=1 UNITS=4
// variant: ELEMENT=BF16 FORMAT=INT8 TOKEN_TILES=1 UNITS=4
// variant: ELEMENT=F16 FORMAT=FP4 TOKEN_TILES=4 UNITS=1
// variant: ELEMENT=F16 FORMAT=Q6_K TOKEN_TILES=2 UNITS=2
#include "mma.cuh"
#include "operands.cuh"

constexpr int UNIT = 64, STEP = UNIT * UNITS, MAX_WARPS = 16;
// Steps that each warp asks for before it needs them.
constexpr int AHEAD = 2;
constexpr bool NATIVE = (i64)FORMAT == (i64)ELEMENT, BYTES = (i64)FORMAT == INT8, NIBBLES = (i64)FORMAT == NF4 || (i64)FORMAT == FP4;

// Each warp's `[token][row]` sums, and after them the input if it is normalised here.
extern __shared__ __align__(16) float partial_sums[][8 * TOKEN_TILES][16];

// Where in a unit this lane's two runs of eight columns are.
INLINE int run_column(int run) { return NATIVE ? 32 * run + threadIdx.x % 4 * 8 : threadIdx.x % 4 * 16 + 8 * run; }

// Weights are read once, so they bypass the L1 cache and leave it to the input.
INLINE void stream(const u8* bytes, u32* words) {
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(bytes));
}

// One lane's share of one row for one step.
struct Share {
    u32 words[UNITS][NIBBLES ? 2 : BYTES ? 4 : 8];
    Words<UNITS> scales;

    INLINE void fetch(const Matrix& matrix, int row, int start) {
        const u8* bytes = matrix.row(row);
        if constexpr (NIBBLES) scales = *(const Words<UNITS>*)matrix.block_scale(row, start);
        UNROLL for (int unit = 0; unit < UNITS; unit++) {
            u32 column = start + unit * UNIT;
            if constexpr (NIBBLES) {
                uint2 codes = __ldg((const uint2*)(bytes + (column + run_column(0)) / 2));
                words[unit][0] = codes.x, words[unit][1] = codes.y;
            } else if constexpr (BYTES) {
                stream(bytes + column + run_column(0), words[unit]);
            } else UNROLL for (int run = 0; run < 2; run++) {
                if constexpr (NATIVE) {
                    stream(bytes + 2 * (column + run_column(run)), words[unit] + 4 * run);
                } else {
                    float values[8];
                    load_run(matrix, FORMAT, row, column + run_column(run), values);
                    UNROLL for (int i = 0; i < 4; i++) words[unit][4 * run + i] = pack(ELEMENT, values[2 * i], values[2 * i + 1]);
                }
            }
        }
    }

    // Columns `2 * index` and the next as `ELEMENT`, without their scale. Lane `i` holds `table[i % 16]` as `entry`.
    INLINE u32 pair(int unit, int index, u32 entry) const {
        if constexpr (NIBBLES) {
            u32 codes = words[unit][index / 4] >> index % 4 * 8;
            return __byte_perm(__shfl_sync(~0u, entry, codes >> 4), __shfl_sync(~0u, entry, codes), 0x5410);
        } else if constexpr (BYTES) {
            // A byte in the mantissa of 2^23 converts faster than the conversion instruction does.
            auto number = [&](int byte) { return __uint_as_float(__byte_perm(words[unit][index / 2] ^ 0x80808080, 0x4b000000, 0x7440 + byte)) - 8388736.0f; };
            float low = number(index % 2 * 2), high = number(index % 2 * 2 + 1);
            return ELEMENT == BF16 ? __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632) : pack(ELEMENT, low, high);
        } else {
            return words[unit][index];
        }
    }
};

INLINE void prefetch(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

// Leaves the input times the gain in `staged`, and each warp's sums of squares.
INLINE void stage(const Operands& p, u16* staged, float (&squares)[8][MAX_WARPS]) {
    int columns = p.weights[0].columns;
    for (int token = 0; token < p.tokens; token++) {
        float sum = 0;
        #pragma unroll 4
        for (int column = 4 * threadIdx.x; column < columns; column += 4 * blockDim.x) {
            float values[4], gains[4];
            load(p.x, F32, token * columns + column, values);
            load(p.gain, F32, column, gains);
            UNROLL for (int i = 0; i < 4; i++) sum += values[i] * values[i], values[i] *= gains[i];
            *(uint2*)(staged + token * columns + column) = {pack(ELEMENT, values[0], values[1]), pack(ELEMENT, values[2], values[3])};
        }
        sum = warp_sum(sum);
        if (threadIdx.x % 32 == 0) squares[token][threadIdx.x / 32] = sum;
    }
    __syncthreads();
}

KERNEL void __launch_bounds__(32 * MAX_WARPS, TOKEN_TILES == 1 ? 2 : 1) project(const Operands p) {
    __shared__ float squares[8][MAX_WARPS];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32, tokens = p.tokens;
    const int rows = p.weights[0].rows, columns = p.weights[0].columns, steps = columns / STEP;
    const int height = p.gated ? 8 : 16, tiles = (rows + height - 1) / height;
    // Rows past the end repeat the last one. What is computed from them is never stored.
    auto row_of = [&](int tile, int half) { return min(tile * height + half * (height - 8) + lane / 4, rows - 1); };

    int next_tile = blockIdx.x, next_step = warp, step_bytes = (u32)p.weights[0].row_bytes / steps;
    auto ask_ahead = [&] {
        if (next_tile >= tiles) return;
        UNROLL for (int half = 0; half < 2; half++) {
            int row = row_of(next_tile, half), offset = lane % 4 * 64;
            if (offset < step_bytes) prefetch(p.weights[half].row(row) + next_step * step_bytes + offset);
            else if (NIBBLES && lane % 4 == 3) prefetch(p.weights[half].block_scale(row, next_step * STEP));
        }
        next_step += warps;
        if (next_step >= steps) next_step = warp, next_tile += gridDim.x;
    };
    for (int i = 0; i < AHEAD; i++) ask_ahead();
    if (p.gain.data && 64 * thread_index() < 4 * columns) prefetch(p.gain.data + 64 * thread_index());
    u32 entry = NIBBLES ? pack(ELEMENT, p.weights[0].table[lane % 16], 0) : 0;
    wait_for_earlier_kernels();
    let_next_kernel_start();

    const u16* x = (const u16*)p.x.data;
    if (p.gain.data) stage(p, (u16*)partial_sums[warps], squares), x = (const u16*)partial_sums[warps];

    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        float sums[TOKEN_TILES][4] = {}, row_scales[2] = {1, 1};
        if (BYTES) UNROLL for (int half = 0; half < 2; half++) row_scales[half] = p.weights[half].scales[p.weights[half].first + row_of(tile, half)];
        for (int step = warp; step < steps; step += warps) {
            Share shares[2];
            UNROLL for (int half = 0; half < 2; half++) shares[half].fetch(p.weights[half], row_of(tile, half), step * STEP);
            ask_ahead();
            UNROLL for (int unit = 0; unit < UNITS; unit++) {
                u32 a[8][2];
                UNROLL for (int i = 0; i < 16; i++) a[i / 2][i % 2] = shares[i % 2].pair(unit, i / 2, entry);
                UNROLL for (int t = 0; t < TOKEN_TILES; t++) {
                    const u16* input = x + min(8 * t + lane / 4, tokens - 1) * columns + step * STEP + unit * UNIT;
                    float unscaled[4] = {};
                    UNROLL for (int run = 0; run < 2; run++) {
                        uint4 b = *(const uint4*)(input + run_column(run));
                        mma16(NIBBLES ? unscaled : sums[t], a[4 * run], a[4 * run + 1], b.x, b.y);
                        mma16(NIBBLES ? unscaled : sums[t], a[4 * run + 2], a[4 * run + 3], b.z, b.w);
                    }
                    if (NIBBLES) UNROLL for (int i = 0; i < 4; i++) sums[t][i] += unscaled[i] * __uint_as_float(shares[i / 2].scales.at[unit]);
                }
            }
        }

        if (tile != blockIdx.x) __syncthreads();
        UNROLL for (int i = 0; i < 4 * TOKEN_TILES; i++)
            partial_sums[warp][i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8] = sums[i / 4][i % 4] * row_scales[i / 2 % 2];
        __syncthreads();
        for (int index = threadIdx.x; index < 16 * tokens; index += blockDim.x) {
            int token = index / 16, line = index % 16;
            if (line >= height || tile * height + line >= rows) continue;
            float product = 0, up = 0, square = 0;
            for (int other = 0; other < warps; other++) {
                product += partial_sums[other][token][line], up += partial_sums[other][token][line | 8];
                if (p.gain.data) square += squares[token][other];
            }
            float scale = p.gain.data ? rsqrtf(square / columns + (float)p.eps) : 1;
            p.finish(token, tile * height + line, product * scale, up * scale);
        }
    }
}
