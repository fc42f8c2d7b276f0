// Up to 192 tokens times 16-bit weights, on Hopper.
//
// A block takes all the tokens and `WIDTH` rows of weights, half from each matrix with a gate. That width gives each
// multiprocessor one block. Where the columns outnumber the rows, a pair of blocks shares them, so each reads half the input.
// target: sm_90a
// variant: ELEMENT=BF16 OUTPUT=BF16 WIDTH=160 GATED=1 TILES=1 SPLITS=1 DEPTH=8 ALIGNED=1 RESIDUAL=0
// variant: ELEMENT=BF16 OUTPUT=BF16 WIDTH=152 GATED=0 TILES=3 SPLITS=1 DEPTH=5 ALIGNED=1 RESIDUAL=0
// variant: ELEMENT=BF16 OUTPUT=F32 WIDTH=40 GATED=0 TILES=2 SPLITS=2 DEPTH=7 ALIGNED=1 RESIDUAL=1
// variant: ELEMENT=F16 OUTPUT=F16 WIDTH=8 GATED=0 TILES=2 SPLITS=2 DEPTH=12 ALIGNED=0 RESIDUAL=1
#include "operands.cuh"
#include "pipeline.cuh"
#include "wgmma_widths.cuh"

// A warpgroup takes a tile of `BOX` tokens.
constexpr int BOX = 64, WARPS = 4 * TILES;
// A block's rows of each matrix. A lane has two neighbours in each eight of them, for two tokens.
constexpr int ROWS = WIDTH / (1 + GATED), EIGHTS = ROWS / 8;
// The blocks of a pair finish one of those tokens each.
constexpr int OWN_TOKENS = 2 / SPLITS;

typedef float Sums[WIDTH / 2];
typedef float Outputs[EIGHTS][2];

struct Stage {
    u16 input[TILES][BOX][BOX], weights[WIDTH][BOX];
};

// `Plan::shared_bytes` in batched.rs.
struct Shared {
    Stage stages[DEPTH];
    Ring<DEPTH> ring;
    Barrier handed_over;
#if SPLITS == 2
    float2 partners_sums[WIDTH / 8][32 * WARPS];
#endif
};

extern __shared__ __align__(1024) Shared shared[];

// A block's first row, and its steps of `BOX` columns.
struct Share {
    int split, top, first_step, steps;

    INLINE Share(const Operands& p) : split(blockIdx.x % SPLITS), top(blockIdx.x / SPLITS * ROWS) {
        const int all_steps = (int)p.weights[0].columns / BOX;
        first_step = all_steps * split / SPLITS;
        steps = all_steps * (split + 1) / SPLITS - first_step;
    }
};

// Few tokens' activations can stay in the L2 cache, if the weights leave first. Those of many must be written back
// anyway, and that costs less now than during the attention.
INLINE void copy_weights(void* target, const TensorMap& map, int row, int column, Barrier& loaded) {
    if (TILES == 1) stream_box(target, map, row, column, loaded);
    else copy_box(target, map, row, column, loaded);
}

// The first weights are asked for while the kernel before still runs.
INLINE void fetch(const TensorMap& weights, const TensorMap& up, const TensorMap& input, int tokens, const Share& share) {
    auto fetch_weights = [&](int step) {
        Barrier& loaded = shared->ring.begin_load(step, (WIDTH + tokens) * BOX * sizeof(u16));
        const int column = (share.first_step + step) * BOX;
        copy_weights(shared->stages[step % DEPTH].weights[0], weights, share.top, column, loaded);
        if (GATED) copy_weights(shared->stages[step % DEPTH].weights[WIDTH - ROWS], up, share.top, column, loaded);
    };
    for (int step = 0; step < min(share.steps, DEPTH); step++) fetch_weights(step);
    wait_for_earlier_kernels();
    for (int step = 0; step < share.steps; step++) {
        if (step >= DEPTH) fetch_weights(step);
        copy_box(shared->stages[step % DEPTH].input, input, 0, (share.first_step + step) * BOX, shared->ring.loaded[step % DEPTH]);
    }
}

// Past the last token a tile holds anything, and what is computed from that is never stored.
INLINE void multiply_steps(Sums& sums, int tile, int steps) {
    auto operand = [](const void* box, int slice) { return advanced(descriptor(shared_address(box), 16, 1024, SWIZZLE_128), 32 * slice); };
    for (int step = 0; step < steps; step++) {
        const Stage& stage = shared->stages[step % DEPTH];
        shared->ring.wait_for_load(step);
        begin_products();
        UNROLL for (int slice = 0; slice < BOX / 16; slice++)
            multiply_whole_width(sums, operand(stage.input[tile], slice), operand(stage.weights, slice), slice > 0 || step > 0);
        end_products();
        wait_for_products<1>();
        if (step > 0) shared->ring.release(step - 1);
    }
    wait_for_products();
    pin<WIDTH>(sums);
}

// Leaves the whole sums of this block's token where the first token's were.
INLINE void add_partners(Sums& sums, int split) {
#if SPLITS == 2
    UNROLL for (int eight = 0; eight < WIDTH / 8; eight++) {
        float* four = sums + 4 * eight;
        const float2 first = {four[0], four[1]}, second = {four[2], four[3]};
        send_to(1 - split, shared->partners_sums[eight][threadIdx.x], split ? first : second, shared->handed_over);
        if (split) four[0] = second.x, four[1] = second.y;
    }
    shared->handed_over.wait(0);
    UNROLL for (int eight = 0; eight < WIDTH / 8; eight++) {
        const float2 partners = shared->partners_sums[eight][threadIdx.x];
        sums[4 * eight] += partners.x, sums[4 * eight + 1] += partners.y;
    }
#endif
}

// A lane's part of one token's row of a matrix.
struct Line {
    // The lane's first output, and how many there are from it on: none if the token does not exist.
    i64 start;
    int count;

    INLINE Line(const Operands& p, int token, int row, i64 pitch) : start(token * pitch + row), count(token < p.tokens ? p.weights[0].rows - row : 0) {}

    INLINE void read(const Buffer& source, Outputs& values) const {
        UNROLL for (int eight = 0; eight < EIGHTS; eight++) {
            if (ALIGNED && 8 * eight < count) load(source, F32, start + 8 * eight, values[eight]);
            if (!ALIGNED) UNROLL for (int i = 0; i < 2; i++) if (8 * eight + i < count) values[eight][i] = get(source, start + 8 * eight + i);
        }
    }

    template <i64 TYPE> INLINE void write(const Buffer& target, const Outputs& values) const {
        // Neighbouring lanes trade 16-bit pairs, so that four of them fill a sector of memory.
        constexpr int TRADED = ALIGNED && TYPE != F32 ? EIGHTS / 2 * 2 : 0;
        const bool is_odd = threadIdx.x % 2;
        UNROLL for (int eight = 0; eight < TRADED; eight += 2) {
            const u32 low = pack(TYPE, values[eight][0], values[eight][1]), high = pack(TYPE, values[eight + 1][0], values[eight + 1][1]);
            const u32 traded = __shfl_xor_sync(~0u, is_odd ? low : high, 1);
            const int offset = 8 * eight + (is_odd ? 6 : 0);
            if (offset < count) *(uint2*)((u16*)target.data + start + offset) = is_odd ? uint2{traded, high} : uint2{low, traded};
        }
        UNROLL for (int eight = TRADED; eight < EIGHTS; eight++) {
            if (ALIGNED && 8 * eight < count) store(target, TYPE, start + 8 * eight, values[eight]);
            if (!ALIGNED) UNROLL for (int i = 0; i < 2; i++) if (8 * eight + i < count) set(target, start + 8 * eight + i, values[eight][i]);
        }
    }
};

// `Operands::finish` for all of a lane's outputs of one token. `sums` has two of them in each four.
INLINE void finish(const Operands& p, int token, int row, const float* sums, Outputs& added) {
    const i64 rows = p.weights[0].rows;
    Outputs products[1 + GATED];
    UNROLL for (int i = 0; i < WIDTH / 4; i++) products[i / 2 / EIGHTS][i / 2 % EIGHTS][i % 2] = sums[i / 2 * 4 + i % 2];
    if (p.products.data) UNROLL for (int matrix = 0; matrix <= GATED; matrix++) {
        const Buffer kept = {p.products.data + matrix * p.tokens * rows * sizeof(float), 0, F32};
        Line(p, token, row, rows).write<F32>(kept, products[matrix]);
    }
    UNROLL for (int eight = 0; eight < EIGHTS; eight++) UNROLL for (int i = 0; i < 2; i++)
        added[eight][i] += GATED ? fast_silu(products[0][eight][i]) * products[GATED][eight][i] : products[0][eight][i];
    Line(p, token, row, p.pitch).write<OUTPUT>(p.y, added);
}

INLINE void compute(const Operands& p, const Share& share, int warp) {
    const int lane = threadIdx.x % 32, token = 16 * warp + 8 * share.split + lane / 4, row = share.top + lane % 4 * 2;
    wait_for_earlier_kernels();
    // The residual arrives during the products.
    Outputs added[OWN_TOKENS] = {};
    if (RESIDUAL) UNROLL for (int own = 0; own < OWN_TOKENS; own++) Line(p, token + 8 * own, row, p.weights[0].rows).read(p.residual, added[own]);

    Sums sums;
    multiply_steps(sums, warp / 4, share.steps);
    add_partners(sums, share.split);
    UNROLL for (int own = 0; own < OWN_TOKENS; own++) finish(p, token + 8 * own, row, sums + 2 * own, added[own]);
}

// One more warp asks for the operands. The box of `input` has all the tokens.
KERNEL void __cluster_dims__(SPLITS) __launch_bounds__(32 * (WARPS + 1), 1) project_batch(
    const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap up, const __grid_constant__ TensorMap input, const Operands p) {
    let_next_kernel_start();
    const Share share(p);
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    shared->ring.set_up(WARPS);
    if (threadIdx.x == 32) prefetch_map(weights), prefetch_map(up), prefetch_map(input);
#if SPLITS == 2
    if (threadIdx.x == 64) shared->handed_over.set_up(1), shared->handed_over.arrive_and_announce(sizeof(shared->partners_sums));
#endif
    publish_barriers();
    if (warp < WARPS) compute(p, share, warp);
    else if (is_elected()) fetch(weights, up, input, p.tokens, share);
}
