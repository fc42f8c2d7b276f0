// A 3 by 3 convolution behind ReLU, or its input's gradient, on Hopper.
//
// A block stays on its multiprocessor and takes tiles of 16 by 16 pixels and `WIDTH` channels in turn. The tile's input
// and its border come to shared memory once, 64 channels at a time. A warp has one line of pixels, and each tap finds that
// line at another offset.
// target: sm_90a
// variant: ELEMENT=BF16 WIDTH=128 BACKWARD=0 REPEAT=0
// variant: ELEMENT=BF16 WIDTH=128 BACKWARD=1 REPEAT=1
// variant: ELEMENT=BF16 WIDTH=64 BACKWARD=1 REPEAT=0
#include "conv3x3.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

constexpr int SIDE = 16, BORDERED = SIDE + 2, BOX = 64, PIECES = BOX / 8, WARPS = SIDE;
constexpr int PATCH_STAGES = 2, WEIGHT_STAGES = 768 / WIDTH;

// The 128-byte swizzle puts piece `i` of row `r` at `i ^ r % 8`, in a pattern that starts at multiples of 1024 bytes.
struct alignas(1024) Patch {
    uint4 pixels[BORDERED * BORDERED][PIECES];
};

struct Shared {
    Patch patches[PATCH_STAGES];
    u16 weights[WEIGHT_STAGES][WIDTH / BOX][BOX][BOX];
    uint4 staging[WARPS][SIDE][PIECES];
    Ring<PATCH_STAGES> patch_ring;
    Ring<WEIGHT_STAGES> weight_ring;
};

static_assert(sizeof(Shared) <= 211 << 10, "`SHARED_BYTES` in mod.rs");

extern __shared__ __align__(1024) Shared shared[];

// Neighbouring blocks take the same pixels, so those are read from memory once.
struct Tile {
    int image, top, left, column;

    static INLINE u32 along(i64 pixels) { return ((u32)pixels + SIDE - 1) / SIDE; }
    static INLINE u32 count(const Operands& p) { return p.images * along(p.height) * along(p.width) * (p.n / WIDTH); }

    INLINE Tile(const Operands& p, u32 index) {
        const u32 columns = p.n / WIDTH, square = index / columns, band = square / along(p.width);
        column = index % columns * WIDTH;
        left = square % along(p.width) * SIDE;
        top = band % along(p.height) * SIDE;
        image = band / along(p.height);
    }
};

// A repeat gives each tile to another block, so that a faulty multiprocessor does not agree with itself.
template <typename Visit> INLINE void for_each_tile(const Operands& p, Visit visit) {
    for (u32 index = (blockIdx.x + REPEAT) % gridDim.x; index < Tile::count(p); index += gridDim.x) visit(Tile(p, index));
}

INLINE void fetch_patches(const TensorMap& x, const Operands& p) {
    u32 passed = 0;
    for_each_tile(p, [&](const Tile& tile) {
        for (int term = 0; term < p.k; term += BOX, passed++) {
            Patch& patch = shared->patches[passed % PATCH_STAGES];
            copy_box(&patch, x, {tile.image, tile.top - 1, tile.left - 1, term}, shared->patch_ring.begin_load(passed, sizeof(patch.pixels)));
        }
    });
}

// A row of the weight is `[tap, input]`. The gradient sums over its rows, and meets each tap from the opposite side.
INLINE void fetch_weights(const TensorMap& weights, const Operands& p) {
    u32 passed = 0;
    for_each_tile(p, [&](const Tile& tile) {
        for (int term = 0; term < p.k; term += BOX) for (int tap = 0; tap < TAPS; tap++, passed++) {
            auto& boxes = shared->weights[passed % WEIGHT_STAGES];
            Barrier& loaded = shared->weight_ring.begin_load(passed, sizeof(boxes));
            UNROLL for (int box = 0; box < WIDTH / BOX; box++) {
                const int column = tile.column + box * BOX;
                if (BACKWARD) copy_box(boxes[box], weights, term, (TAPS - 1 - tap) * p.n + column, loaded);
                else copy_box(boxes[box], weights, column, tap * p.k + term, loaded);
            }
        }
    });
}

// Adds one tap's product, for the 16 pixels of `patch` from `first` on.
INLINE void multiply_tap(float (&sums)[WIDTH / 2], const Patch& patch, int first, u32 passed) {
    const int lane = threadIdx.x % 32, pixel = first + lane % 16;
    u32 a[BOX / 16][4];
    UNROLL for (int slice = 0; slice < BOX / 16; slice++) LOAD_MATRICES_4("", a[slice], &patch.pixels[pixel][(2 * slice + lane / 16) ^ pixel % 8]);
    if (!BACKWARD) UNROLL for (int slice = 0; slice < BOX / 16; slice++) UNROLL for (int i = 0; i < 4; i++)
        asm volatile("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a[slice][i]) : "r"(0));

    const auto& boxes = shared->weights[passed % WEIGHT_STAGES];
    const u64 b = descriptor(shared_address(boxes), BACKWARD ? sizeof(boxes[0]) : 16, 1024, SWIZZLE_128);
    shared->weight_ring.wait_for_load(passed);
    begin_products();
    // A descriptor counts in 16 bytes. The next 16 terms are 16 rows down, or 32 bytes along a row.
    UNROLL for (int slice = 0; slice < BOX / 16; slice++)
        multiply<WIDTH, BACKWARD>(sums, {a[slice][0], a[slice][1]}, {a[slice][2], a[slice][3]}, b + (BACKWARD ? 128 : 2) * slice, true);
    end_products(), wait_for_products();
    shared->weight_ring.release(passed);
}

// Two gradients, each kept where its input is positive.
INLINE u32 through_relu(u32 gradients, u32 inputs) {
    u32 kept;
    asm("set.gt.u32.bf16x2 %0, %1, %2;" : "=r"(kept) : "r"(inputs), "r"(0));
    return gradients & kept;
}

// Stores 64 channels of a warp's line, which starts at `start` in `y` and has `pixels` inside the image. A repeat
// stores nothing, and returns whether all that is there is the same.
INLINE bool finish_box(const Operands& p, const float* sums, i64 start, int column, int pixels) {
    const int lane = threadIdx.x % 32;
    auto& staging = shared->staging[threadIdx.x / 32];
    // In turn `i`, a lane moves the same piece of pixel `4 * i + lane / 8`.
    auto piece_of = [&](const Buffer& buffer, int turn) {
        return (Words<4>*)((u16*)buffer.data + start + (4 * turn + lane / 8) * p.n + column) + lane % 8;
    };
    Words<4> inputs[4];
    if (BACKWARD) UNROLL for (int turn = 0; turn < 4; turn++) inputs[turn] = 4 * turn + lane / 8 < pixels ? *piece_of(p.third, turn) : Words<4>{};

    const u32 biases = BACKWARD ? 0 : __ldg((const u32*)p.third.data + column / 2 + lane);
    __syncwarp();
    UNROLL for (int piece = 0; piece < PIECES; piece += 2) {
        u32 pairs[4];
        UNROLL for (int i = 0; i < 2; i++) {
            const float* own = sums + 4 * (piece + i);
            const float2 bias = BACKWARD ? float2{-0.0f, -0.0f} : unpack(ELEMENT, __shfl_sync(~0u, biases, 4 * (piece + i) + lane % 4));
            UNROLL for (int half = 0; half < 2; half++) pairs[2 * i + half] = pack(ELEMENT, own[2 * half] + bias.x, own[2 * half + 1] + bias.y);
        }
        store_matrices(&staging[lane % 16][(piece + lane / 16) ^ lane % 8], pairs[0], pairs[1], pairs[2], pairs[3]);
    }
    __syncwarp();

    bool agrees = true;
    UNROLL for (int turn = 0; turn < 4; turn++) {
        const int pixel = 4 * turn + lane / 8;
        if (pixel >= pixels) continue;
        Words<4> values = (const Words<4>&)staging[pixel][lane % 8 ^ pixel % 8];
        if (BACKWARD) UNROLL for (int i = 0; i < 4; i++) values.at[i] = through_relu(values.at[i], inputs[turn].at[i]);
        if (REPEAT) {
            const Words<4> stored = *piece_of(p.y, turn);
            UNROLL for (int i = 0; i < 4; i++) agrees &= stored.at[i] == values.at[i];
        } else {
            *piece_of(p.y, turn) = values;
        }
    }
    return agrees;
}

INLINE void multiply_tiles(const Operands& p, int warp, const Buffer& flag, u32 label) {
    u32 patches = 0, taps = 0;
    for_each_tile(p, [&](const Tile& tile) {
        const int line = tile.top + warp, pixels = line < p.height ? (int)p.width - tile.left : 0;
        const i64 start = ((tile.image * p.height + line) * p.width + tile.left) * p.n;
        const int own_pixel = threadIdx.x % SIDE, own_box = threadIdx.x / SIDE % (WIDTH / BOX);
        if (BACKWARD && own_pixel < pixels) prefetch((const u16*)p.third.data + start + own_pixel * p.n + tile.column + own_box * BOX);

        float sums[WIDTH / 2] = {};
        for (int term = 0; term < p.k; term += BOX, patches++) {
            shared->patch_ring.wait_for_load(patches);
            #pragma unroll 1
            for (int down = 0; down < 3; down++) UNROLL for (int across = 0; across < 3; across++)
                multiply_tap(sums, shared->patches[patches % PATCH_STAGES], (warp + down) * BORDERED + across, taps++);
            shared->patch_ring.release(patches);
        }
        pin<WIDTH>(sums);
        UNROLL for (int box = 0; box < WIDTH / BOX; box++)
            if (!finish_box(p, sums + box * BOX / 2, start, tile.column + box * BOX, pixels)) atomicMin((u32*)flag.data, label);
    });
}

// Names for profiles and fault reports.
#if REPEAT
#define conv3x3 repeat_conv3x3
#elif BACKWARD
#define conv3x3 conv3x3_backward
#endif

KERNEL void __launch_bounds__(32 * (WARPS + 4), 1)
    conv3x3(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weights, const Operands p, Buffer flag, i64 label) {
    shared->patch_ring.set_up(WARPS);
    shared->weight_ring.set_up(WARPS);
    publish_barriers();
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp < WARPS) {
        take_registers<WARPS / 4>();
        multiply_tiles(p, warp, flag, label);
    } else {
        give_registers<WARPS / 4>();
        if (threadIdx.x == 32 * WARPS) fetch_patches(x, p);
        else if (threadIdx.x == 32 * (WARPS + 1)) fetch_weights(weights, p);
    }
}
