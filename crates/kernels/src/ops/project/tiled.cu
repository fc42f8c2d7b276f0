// Tiles of up to 64 tokens times quantised weights, or each times its own expert's, on `mma.sync`.
//
// A block takes one tile of tokens and 128 rows, or 64 of each matrix with a gate. Its warps share the input in shared
// memory, and each unpacks its own sixteen rows in registers. Where that leaves too few blocks, the columns are split too.
// variant: ELEMENT=BF16 FORMAT=records(4,0,UNSIGNED,SIX_BITS) TOKEN_TILES=4 DEPTH=2
// variant: ELEMENT=BF16 FORMAT=records(4,2,CENTRED,SIGNED_BYTES) TOKEN_TILES=8 DEPTH=1
// variant: ELEMENT=F32 FORMAT=records(2,1,CENTRED,SIGNED_BYTES) TOKEN_TILES=2 DEPTH=2
// variant: ELEMENT=F16 FORMAT=NF4 TOKEN_TILES=4 DEPTH=2
// variant: ELEMENT=BF16 FORMAT=INT8 TOKEN_TILES=2 DEPTH=0
// variant: ELEMENT=BF16 FORMAT=BF16 TOKEN_TILES=1 DEPTH=1
#include "line.cuh"

constexpr int THREADS = 256, ROWS = 128, TOKENS = 8 * TOKEN_TILES, PIECES = LINE_BYTES / 16;

// The twin of the size in tiled.rs. A token's runs are in the order that the lanes read them, and the rest of its row
// moves the next token's to other banks. After it come `DEPTH` stages for each warp.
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

// A step of a warp's weights, as they are stored.
typedef uint4 Stage[2][8][PIECES];

// A warp's eight rows of one matrix. What is computed from those that do not exist is never stored.
struct HalfTile {
    const u8* bytes;
    // Those of this lane's row.
    const float* scales;
    int count, own, row_bytes;

    INLINE HalfTile(const Matrix& matrix, int expert, int row) : count(min(8, (int)matrix.rows - row)), row_bytes(matrix.row_bytes) {
        const i64 first = expert * matrix.rows + min(row, (int)matrix.rows - 1);
        own = max(0, min((int)threadIdx.x % 32 / 4, count - 1));
        bytes = matrix.row(first), scales = BYTES ? matrix.scales + matrix.first + first + own : matrix.block_scale(first + own, 0);
    }

    INLINE void start_copy(uint4 (&target)[8][PIECES], int step) const {
        UNROLL for (int first = 0; first < 8 * PIECES; first += 32) {
            const int index = first + threadIdx.x % 32, line = index / PIECES, offset = step * LINE_BYTES + index % PIECES * 16;
            if (line < count && (REPACKED || offset < row_bytes))
                asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(shared_address(target[0] + index)), "l"(bytes + line * row_bytes + offset) : "memory");
        }
    }

    // Without room for a stage, it reads straight from memory.
    INLINE void read(Line& line, const uint4 (&staged)[8][PIECES], int step, int columns) const {
        const u8* source = DEPTH > 0 ? (const u8*)staged[own] : bytes + own * row_bytes + step * LINE_BYTES;
        if constexpr (REPACKED) line.read(source);
        else line.read_stored(source, scales + step * (RECORD / 64), columns - step * RECORD);
    }
};

INLINE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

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
    const int warp_row = slab * height + warp * (height / 8), apart = p.gated ? 0 : 8, upper_row = warp_row + lane / 4, lower_row = upper_row + apart;
    const HalfTile own[2] = {{p.weights[0], expert, warp_row}, {p.weights[1], expert, warp_row + apart}};
    auto stage_of = [&](int step) -> Stage& { return ((Stage*)(shared + 1))[warp * DEPTH + (DEPTH == 2 ? step % 2 : 0)]; };
    auto stage_weights = [&](int step) {
        if (DEPTH > 0 && step < end) UNROLL for (int half = 0; half < 2; half++) own[half].start_copy(stage_of(step)[half], step);
    };
    UNROLL for (int ahead = 0; ahead < DEPTH; ahead++) stage_weights(begin + ahead);
    if (threadIdx.x < count) {
        const u32 target = order ? order[first + threadIdx.x] : first + threadIdx.x;
        shared->sources[threadIdx.x] = target / (u32)tiling.fan_out, shared->targets[threadIdx.x] = target;
    }
    __syncthreads();
    wait_for_earlier_kernels();
    stage_inputs(p, count, begin);
    end_copy_group(), end_copy_group();

    // What is computed from a token past `count` is never stored.
    float sums[TOKEN_TILES][4] = {};
    #pragma unroll 1
    for (int step = begin; step < end; step++) {
        // Inputs and weights take turns at being a group, so with two stages the last weights may still be on their way.
        asm volatile("cp.async.wait_group %0;" ::"n"(DEPTH == 2 ? 1 : 0) : "memory");
        __syncthreads();
        Line lines[2];
        UNROLL for (int half = 0; half < 2; half++) own[half].read(lines[half], stage_of(step)[half], step, columns);
        if (step + 1 < end) stage_inputs(p, count, step + 1);
        end_copy_group();
        __syncwarp();
        stage_weights(step + DEPTH);
        end_copy_group();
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
