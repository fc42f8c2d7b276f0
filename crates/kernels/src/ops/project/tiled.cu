// Tiles of up to 64 tokens times quantised weights, or each times its own expert's, on `mma.sync`.
//
// A block takes one tile of tokens and 128 rows, or 64 of each matrix with a gate. Its warps share the input in shared
// memory, and each unpacks its own sixteen rows in registers. Where that leaves too few blocks, the columns are split too.
// variant: ELEMENT=BF16 FORMAT=records(4,0,UNSIGNED,SIX_BITS) TOKEN_TILES=4
// variant: ELEMENT=BF16 FORMAT=records(4,2,CENTRED,SIGNED_BYTES) TOKEN_TILES=8
// variant: ELEMENT=F32 FORMAT=records(2,1,CENTRED,SIGNED_BYTES) TOKEN_TILES=2
// variant: ELEMENT=F16 FORMAT=NF4 TOKEN_TILES=4
// variant: ELEMENT=BF16 FORMAT=INT8 TOKEN_TILES=2
// variant: ELEMENT=BF16 FORMAT=BF16 TOKEN_TILES=1
#include "line.cuh"

// `AHEAD` steps of weights are on their way to the second-level cache.
constexpr int THREADS = 256, ROWS = 128, TOKENS = 8 * TOKEN_TILES, AHEAD = 4;

// The twin of the size in tiled.rs. A token's runs are in the order that the lanes read them, and the rest of its row
// moves the next token's to other banks.
struct Shared {
    Value inputs[2][TOKENS][RECORD + (TF32 ? 4 : 32)];
    float table[16];
    // Each token's row of the input, and of the output.
    u32 sources[TOKENS], targets[TOKENS];
};

extern __shared__ __align__(128) Shared shared[];

// The twin of `Tiling` in tiled.rs.
struct Tiling {
    Buffer tiles, order, partials;
    i64 splits, fan_out;
};
TWIN(Tiling, 88, AT(tiles, 0) && AT(order, 24) && AT(partials, 48) && AT(splits, 72) && AT(fan_out, 80));

// A lane's row of one matrix.
struct Row {
    const u8* bytes;
    const float* scales;

    INLINE Row(const Matrix& matrix, i64 row) : bytes(matrix.row(row)), scales(BYTES ? matrix.scales + matrix.first + row : matrix.block_scale(row, 0)) {}

    INLINE void fetch(Line& line, int step, int columns) const {
        if constexpr (REPACKED) line.read(bytes + step * LINE_BYTES);
        else line.read_stored(bytes + step * LINE_BYTES, scales + step * (RECORD / 64), columns - step * RECORD);
    }

    INLINE void ask_for(int step, int row_bytes) const {
        const int within = threadIdx.x % 4 * 128, offset = step * LINE_BYTES + within;
        if (within < LINE_BYTES && offset < row_bytes) prefetch(bytes + offset);
    }
};

// Starts to copy a step of the tile's inputs. Past the last column they are zero.
INLINE void stage_inputs(const Operands& p, int count, int step) {
    constexpr int COPIES = RECORD / VALUES_PER_COPY;
    const int columns = p.weights[0].columns, within = threadIdx.x % COPIES * VALUES_PER_COPY, column = step * RECORD + within;
    const int chunk = within / 8, lane = chunk / NEIGHBOURS % 4, run = chunk / (4 * NEIGHBOURS) * NEIGHBOURS + chunk % NEIGHBOURS;
    UNROLL for (int first = 0; first < TOKENS; first += THREADS / COPIES) {
        const int token = first + threadIdx.x / COPIES;
        if (token >= count) break;
        const Value* source = (const Value*)p.x.data + (i64)shared->sources[token] * columns + (column < columns ? column : 0);
        copy_async(&shared->inputs[step % 2][token][8 * (4 * run + lane) + within % 8], source, column < columns);
    }
}

KERNEL void __launch_bounds__(THREADS, LOW_BITS < 8 || LOW_BITS == 8 && TOKEN_TILES < 8 ? 2 : 1) project_tiles(const Operands p, const Tiling tiling) {
    let_next_kernel_start();
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, rows = p.weights[0].rows, columns = p.weights[0].columns;
    const int height = p.gated ? ROWS / 2 : ROWS, slabs = (rows + height - 1) / height, splits = tiling.splits;
    const int slab = blockIdx.x % slabs, split = blockIdx.x / slabs % splits, tile = blockIdx.x / slabs / splits;
    const int all_steps = (columns + RECORD - 1) / RECORD, begin = all_steps * split / splits, end = all_steps * (split + 1) / splits;
    const u32* const order = (const u32*)tiling.order.data;
    if (LAYOUT.meaning == TABLE && threadIdx.x < 16) shared->table[threadIdx.x] = p.weights[0].table[threadIdx.x];

    int expert = 0, first = tile * TOKENS, count = min(TOKENS, (int)p.tokens - first);
    if (order) {
        wait_for_earlier_kernels();
        const u32* entry = (const u32*)tiling.tiles.data + 3 * tile;
        expert = entry[0], first = entry[1], count = entry[2];
        if (count == 0) return;
    }
    const int upper_row = slab * height + warp * (height / 8) + lane / 4, lower_row = upper_row + (p.gated ? 0 : 8);
    const Row own[2] = {{p.weights[0], (i64)expert * rows + min(upper_row, rows - 1)}, {p.weights[1], (i64)expert * rows + min(lower_row, rows - 1)}};
    auto ask_for = [&](int step) {
        if (step < end) UNROLL for (const Row& row : own) row.ask_for(step, p.weights[0].row_bytes);
    };
    Line next[2];
    UNROLL for (int half = 0; half < 2; half++) own[half].fetch(next[half], begin, columns);
    UNROLL for (int step = 1; step < AHEAD; step++) ask_for(begin + step);
    if (threadIdx.x < count) {
        const u32 target = order ? order[first + threadIdx.x] : first + threadIdx.x;
        shared->sources[threadIdx.x] = target / (u32)tiling.fan_out, shared->targets[threadIdx.x] = target;
    }
    __syncthreads();
    wait_for_earlier_kernels();
    stage_inputs(p, count, begin);

    // What is computed from a token past `count` is never stored.
    float sums[TOKEN_TILES][4] = {};
    #pragma unroll 1
    for (int step = begin; step < end; step++) {
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
        const Line lines[2] = {next[0], next[1]};
        if (step + 1 < end) {
            stage_inputs(p, count, step + 1);
            UNROLL for (int half = 0; half < 2; half++) own[half].fetch(next[half], step + 1, columns);
            ask_for(step + AHEAD);
        }
        UNROLL for (int run = 0; run < RUNS; run++) {
            u32 a[4][2];
            unpack_run(lines, run, shared->table, a);
            UNROLL for (int t = 0; t < TOKEN_TILES; t++) multiply_run(sums[t], a, &shared->inputs[step % 2][8 * t + lane / 4][8 * (4 * run + lane % 4)]);
        }
    }

    const float scales[2] = {BYTES ? *own[0].scales : 1, BYTES ? *own[1].scales : 1};
    auto token_of = [&](int i) { return i / 2 * 8 + lane % 4 * 2 + i % 2; };
    // All at once, since no load may pass a store.
    float added[2 * TOKEN_TILES][2] = {};
    if (p.residual.data && splits == 1) UNROLL for (int i = 0; i < 2 * TOKEN_TILES; i++) {
        const int token = shared->targets[min(token_of(i), count - 1)];
        added[i][0] = p.added(token, min(upper_row, rows - 1)), added[i][1] = p.added(token, min(lower_row, rows - 1));
    }
    UNROLL for (int i = 0; i < 2 * TOKEN_TILES; i++) {
        if (token_of(i) >= count || upper_row >= rows) continue;
        const int token = shared->targets[token_of(i)];
        const float upper = scales[0] * sums[i / 2][i % 2], lower = scales[1] * sums[i / 2][2 + i % 2];
        if (splits > 1) {
            float* partials = (float*)tiling.partials.data + (split * (1 + p.gated) * p.tokens + token) * rows;
            partials[upper_row] = upper;
            if (lower_row < rows) partials[p.gated * p.tokens * rows + lower_row] = lower;
        } else {
            p.finish(token, upper_row, upper, lower, added[i][0]);
            if (!p.gated && lower_row < rows) p.finish(token, lower_row, lower, 0, added[i][1]);
        }
    }
}

// A thread adds the splits of one output, always in the same order.
KERNEL void add_splits(const Operands p, const Tiling tiling) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const u32 rows = p.weights[0].rows, outputs = p.tokens * rows, index = thread_index();
    if (index >= outputs) return;
    const float added = p.added(index / rows, index % rows);
    float product = 0, up = 0;
    #pragma unroll 8
    for (int split = 0; split < (int)tiling.splits; split++) {
        const float* partials = (const float*)tiling.partials.data + split * (1 + p.gated) * outputs + index;
        product += partials[0];
        if (p.gated) up += partials[outputs];
    }
    p.finish(index / rows, index % rows, product, up, added);
}
