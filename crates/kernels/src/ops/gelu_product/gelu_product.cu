// A matrix product with GELU or its gradient behind it, on Hopper.
//
// A block takes tiles of 128 by 256, and shares each tile's weights with the other block of its cluster. Two
// warpgroups multiply, while a third finishes the tile before. With `REPEAT` it stores nothing, and checks the stored
// gradient with each tile on other multiprocessors than made it.
// target: sm_90a
// variant: ELEMENT=BF16 BACKWARD=0 TANH=0 REPEAT=0
// variant: ELEMENT=BF16 BACKWARD=1 TANH=0 REPEAT=0
// variant: ELEMENT=BF16 BACKWARD=1 TANH=1 REPEAT=0
// variant: ELEMENT=BF16 BACKWARD=1 TANH=0 REPEAT=1
#include "pipeline.cuh"
#include "wgmma.cuh"
#include "gelu.cuh"
#include "gelu_product.cuh"

constexpr int HEIGHT = 128, WIDTH = 256, BOX = 64, STAGES = 3, WARPS = HEIGHT / 16, FINISHERS = 4;

struct Shared {
    struct {
        u16 rows[HEIGHT / BOX][BOX][BOX], weights[WIDTH / BOX][BOX][BOX];
    } stages[STAGES];
    // The rounded product. Against bank conflicts, piece `i` of row `r` is at `i ^ r % 8`.
    uint4 product[WARPS][16][WIDTH / 8];
    float column_sums[FINISHERS][WIDTH];
    Barrier loaded[STAGES], multiplied[STAGES], rounded[WARPS], finished[WARPS];
};

static_assert(sizeof(Shared) <= (212 << 10) + 256, "`SHARED_BYTES` in mod.rs");

// The swizzle's pattern starts at multiples of 1024 bytes.
extern __shared__ __align__(1024) Shared shared[];

// This block's tiles in turn. Neighbouring clusters take the same rows, so those are read from memory once.
struct Tile {
    const Operands& p;
    int turn = -1, row, column;
    INLINE Tile(const Operands& p) : p(p) { advance(); }
    INLINE bool exists() const { return row - (int)blockIdx.x % 2 * HEIGHT < (int)p.m; }
    INLINE void advance() {
        u32 index = (blockIdx.x / 2 + REPEAT) % (gridDim.x / 2) + ++turn * (gridDim.x / 2), across = ((u32)p.n + WIDTH - 1) / WIDTH;
        row = (index / across * 2 + blockIdx.x % 2) * HEIGHT, column = index % across * WIDTH;
    }
};

struct Slot {
    int stage = 0, turn = 0;
    INLINE void advance() {
        if (++stage == STAGES) stage = 0, turn++;
    }
};

// Fills the stages in turn. No warp is left for this, since a product this wide needs 168 registers in every thread.
struct Loader {
    const TensorMap &rows, &weights;
    Tile tile;
    Slot slot;
    int term = 0;

    // It also waits after the last tile, because the block must not end while the other still arrives at its barriers.
    INLINE void refill(int terms) {
        shared->multiplied[slot.stage].wait(slot.turn - 1);
        if (tile.exists() && threadIdx.x % 32 == 0) {
            auto& stage = shared->stages[slot.stage];
            Barrier& loaded = shared->loaded[slot.stage];
            loaded.arrive_and_announce(sizeof(stage));
            UNROLL for (int i = 0; i < 2; i++) {
                int box = blockIdx.x % 2 * 2 + i, column = tile.column + box * BOX;
                copy_box(stage.rows[i], rows, tile.row + i * BOX, term, loaded);
                copy_box_to_both(stage.weights[box], weights, BACKWARD ? term : column, BACKWARD ? column : term, loaded);
            }
        }
        __syncwarp();
        slot.advance(), term += BOX;
        if (term >= terms) term = 0, tile.advance();
    }
};

INLINE void multiply_tiles(const TensorMap& rows, const TensorMap& weights, const Operands& p, int warp) {
    Loader loader = {rows, weights, Tile(p)};
    auto refill = [&] {
        if (warp == WARPS - 1) loader.refill(p.k);
    };
    for (int stage = 0; stage < STAGES; stage++) refill();
    const int lane = threadIdx.x % 32;
    auto release = [&](int stage) {
        if (lane == 0 && warp % 4 < 2) shared->multiplied[stage].arrive_at(warp % 4);
    };
    Slot slot;
    for (Tile tile(p); tile.exists(); tile.advance()) {
        u32 biases[WIDTH / 64];
        if (!BACKWARD) UNROLL for (int i = 0; i < WIDTH / 64; i++)
            biases[i] = __ldg((const u32*)p.third.data + min(tile.column / 2 + 32 * i + lane, (int)p.n / 2 - 1));
        float sums[WIDTH / 2];
        int earlier = 0;
        for (int term = 0; term < (int)p.k; term += BOX, earlier = slot.stage, slot.advance()) {
            auto& stage = shared->stages[slot.stage];
            u64 a = descriptor(shared_address(stage.rows[warp / 4]), 16, 1024, SWIZZLE_128);
            u64 b = descriptor(shared_address(stage.weights), BACKWARD ? sizeof(stage.weights[0]) : 16, 1024, SWIZZLE_128);
            shared->loaded[slot.stage].wait(slot.turn);
            begin_products();
            UNROLL for (int i = 0; i < BOX / 16; i++) multiply<WIDTH, BACKWARD>(sums, a + 2 * i, b + (BACKWARD ? 128 : 2) * i, i > 0 || term > 0);
            end_products(), wait_for_products<1>();
            if (term > 0) release(earlier), refill();
        }
        wait_for_products(), release(earlier), refill();
        pin<WIDTH>(sums);

        shared->finished[warp].wait(tile.turn - 1);
        UNROLL for (int piece = 0; piece < WIDTH / 8; piece += 2) {
            u32 pairs[4];
            UNROLL for (int i = 0; i < 2; i++) {
                const float* own = sums + 4 * (piece + i);
                float2 bias = {-0.0f, -0.0f};
                if (!BACKWARD) bias = unpack(ELEMENT, __shfl_sync(~0u, biases[piece / 8], (piece + i) % 8 * 4 + lane % 4));
                UNROLL for (int half = 0; half < 2; half++) pairs[2 * i + half] = pack(ELEMENT, own[2 * half] + bias.x, own[2 * half + 1] + bias.y);
            }
            store_matrices(&shared->product[warp][lane % 16][piece / 8 * 8 + ((piece % 8 + lane / 16) ^ lane % 8)], pairs[0], pairs[1], pairs[2], pairs[3]);
        }
        shared->rounded[warp].arrive();
    }
}

// Eight columns of one row, at `offset` bytes.
INLINE void finish_piece(const Operands& p, i64 offset, bool inside, Words<4> product, Words<4> hidden, float (&column_sums)[8]) {
    Words<4> activated, gradient;
    UNROLL for (int i = 0; i < 4; i++) {
        float2 x = unpack(ELEMENT, (BACKWARD ? hidden : product).at[i]), grad = unpack(ELEMENT, product.at[i]);
        activated.at[i] = pack(ELEMENT, gelu_value(x.x), gelu_value(x.y));
        if (!BACKWARD) continue;
        grad.x *= gelu_derivative(x.x), grad.y *= gelu_derivative(x.y);
        column_sums[2 * i] += grad.x, column_sums[2 * i + 1] += grad.y;
        gradient.at[i] = pack(ELEMENT, grad.x, grad.y);
    }
    if (!inside) return;
    // The outputs are too large for the cache, and would only push the operands out of it.
    __stcs((uint4*)(p.activated.data + offset), (const uint4&)activated);
    __stcs((uint4*)(p.hidden.data + offset), (const uint4&)(BACKWARD ? gradient : product));
}

// Whether the `stored` gradient is what `finish_piece` makes, to within a rounding.
INLINE bool piece_agrees(Words<4> product, Words<4> hidden, Words<4> stored) {
    auto agrees = [](float product, float hidden, float stored) {
        const float expected = product * gelu_derivative(hidden), size = fabsf(expected);
        return fabsf(stored - expected) <= 0x1p-7f * size + 1e-6f * fabsf(product) + 1e-37f || !(size < 1e37f);
    };
    bool all = true;
    UNROLL for (int i = 0; i < 4; i++) {
        const float2 grad = unpack(ELEMENT, product.at[i]), x = unpack(ELEMENT, hidden.at[i]), got = unpack(ELEMENT, stored.at[i]);
        all &= agrees(grad.x, x.x, got.x) & agrees(grad.y, x.y, got.y);
    }
    return all;
}

INLINE void finishers_meet() { asm volatile("bar.sync 1, %0;" ::"n"(32 * FINISHERS) : "memory"); }

// A warp finishes the rows of one warp from each group. Each tile leaves its column sums in a row of `partials`.
INLINE void finish_tiles(const Operands& p, int finisher, const Buffer& flag, u32 label) {
    constexpr int AHEAD = 8;
    const int lane = threadIdx.x % 32, m = p.m, n = p.n;
    const i64 pitch = 2 * p.n;
    for (Tile tile(p); tile.exists(); tile.advance()) {
        const int top = tile.row + 16 * finisher, column = tile.column + 8 * lane;
        // The row of each of the 32 steps. Past the edges the product is zero.
        auto below = [](int step) { return step / 16 * 64 + step % 16; };
        const int height = column < n ? m - top : 0;
        const i64 start = 2 * ((i64)top * n + column);
        Words<4> hidden[AHEAD], stored[AHEAD];
        auto fetch = [&](int slot, i64 offset, bool inside) {
            if (BACKWARD) hidden[slot] = inside ? *(const Words<4>*)(p.third.data + offset) : Words<4>{};
            if (REPEAT) stored[slot] = inside ? *(const Words<4>*)(p.hidden.data + offset) : Words<4>{};
        };
        UNROLL for (int i = 0; i < AHEAD; i++) fetch(i, start + i * pitch, i < height);
        bool agrees = true;
        float column_sums[8] = {};
        #pragma unroll 1
        for (int first = 0; first < 32; first += AHEAD) {
            const int warp = first / 16 * 4 + finisher, left = height - below(first), left_ahead = first + AHEAD < 32 ? height - below(first + AHEAD) : 0;
            i64 offset = start + below(first) * pitch, ahead = start + below(first + AHEAD) * pitch;
            if (first % 16 == 0) shared->rounded[warp].wait(tile.turn);
            UNROLL for (int i = 0; i < AHEAD; i++, offset += pitch, ahead += pitch) {
                Words<4> product = (const Words<4>&)shared->product[warp][first % 16 + i][lane ^ i];
                if (REPEAT) agrees &= piece_agrees(product, hidden[i], stored[i]);
                else finish_piece(p, offset, i < left, product, hidden[i], column_sums);
                fetch(i, ahead, i < left_ahead);
            }
            if ((first + AHEAD) % 16 == 0) shared->finished[warp].arrive();
        }
        if (!agrees) atomicMin((u32*)flag.data, label);
        if (!BACKWARD || REPEAT || tile.row >= m) continue;

        finishers_meet();
        (Words<8>&)shared->column_sums[finisher][8 * lane] = (const Words<8>&)column_sums;
        finishers_meet();
        for (int own = 32 * finisher + lane; own < WIDTH && tile.column + own < n; own += 32 * FINISHERS) {
            float total = 0;
            UNROLL for (int other = 0; other < FINISHERS; other++) total += shared->column_sums[other][own];
            ((float*)p.partials.data)[tile.row / HEIGHT * p.n + tile.column + own] = total;
        }
    }
}

// Names for profiles and fault reports.
#if REPEAT
#define gelu_product repeat_gelu_product
#elif BACKWARD
#define gelu_product gelu_product_backward
#endif

KERNEL void __cluster_dims__(2) __launch_bounds__(32 * (WARPS + FINISHERS), 1)
    gelu_product(const __grid_constant__ TensorMap rows, const __grid_constant__ TensorMap weights, const Operands p, Buffer flag, i64 label) {
    if (threadIdx.x < STAGES) shared->loaded[threadIdx.x].set_up(1), shared->multiplied[threadIdx.x].set_up(4);
    if (threadIdx.x < WARPS) shared->rounded[threadIdx.x].set_up(32), shared->finished[threadIdx.x].set_up(32);
    publish_barriers();
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp < WARPS) multiply_tiles(rows, weights, p, warp);
    else finish_tiles(p, warp - WARPS, flag, label);
}
