// A matrix product on Hopper's asynchronous tensor cores, for operands without a batch.
//
// A block stays on its multiprocessor and takes tiles in turn. One warp asks the copy engine for the operands, and so
// runs ahead into the next tile. Two warpgroups multiply 64 rows each. `A_BY_TERM` and `B_BY_TERM` say that an operand
// is stored with a row for each term of the sum.
// target: sm_90a
// variant: ELEMENT=BF16 OUTPUT=BF16 A_BY_TERM=0 B_BY_TERM=0
// variant: ELEMENT=F16 OUTPUT=F32 A_BY_TERM=1 B_BY_TERM=1
#include "pipeline.cuh"
#include "product.cuh"
#include "wgmma.cuh"

constexpr int HEIGHT = 128, WIDTH = 256, STAGES = 4, WARPS = HEIGHT / 16;
typedef u16 Box[BOX][BOX];

struct Stage {
    Box a[HEIGHT / BOX], b[WIDTH / BOX];
};

struct Shared {
    Stage stages[STAGES];
    Staging staging[WARPS];
    Ring<STAGES> ring;
};

static_assert(sizeof(Shared) <= (212 << 10) + 64, "`HOPPER` in mod.rs");

// The swizzle's pattern starts at multiples of 1024 bytes.
extern __shared__ __align__(1024) Shared shared[];

typedef Tile<HEIGHT, WIDTH> OwnTile;

INLINE u32 tile_count(const Product& p) { return OwnTile::down(p) * OwnTile::across(p) * (u32)p.splits; }

template <bool BY_TERM, int BOXES> INLINE void fetch(Box (&boxes)[BOXES], const TensorMap& map, int first, int term, Barrier& loaded) {
    UNROLL for (int box = 0; box < BOXES; box++) {
        int line = first + box * BOX;
        copy_box(boxes[box], map, BY_TERM ? term : line, BY_TERM ? line : term, loaded);
    }
}

INLINE void fetch_tiles(const TensorMap& a, const TensorMap& b, const Product& p) {
    u32 fetched = 0;
    for (u32 index = blockIdx.x; index < tile_count(p); index += gridDim.x) {
        const OwnTile tile(p, index);
        for (int step = tile.first_step; step < tile.first_step + tile.steps; step++, fetched++) {
            Stage& stage = shared->stages[fetched % STAGES];
            Barrier& loaded = shared->ring.begin_load(fetched, sizeof(Stage));
            fetch<A_BY_TERM>(stage.a, a, tile.row, step * BOX, loaded);
            fetch<B_BY_TERM>(stage.b, b, tile.column, step * BOX, loaded);
        }
    }
}

// The terms from `16 * slice` on. They are 32 bytes along a row, or 16 rows down, and a descriptor counts in 16 bytes.
template <bool BY_TERM> INLINE u64 operand(const Box& box, int slice) {
    return descriptor(shared_address(box), BY_TERM ? sizeof(Box) : 16, 1024, SWIZZLE_128) + (BY_TERM ? 128 : 2) * slice;
}

INLINE void multiply_tiles(const Product& p, int warp) {
    u32 taken = 0;
    for (u32 index = blockIdx.x; index < tile_count(p); index += gridDim.x) {
        const OwnTile tile(p, index);
        float sums[WIDTH / 2];
        for (int step = 0; step < tile.steps; step++, taken++) {
            const Stage& stage = shared->stages[taken % STAGES];
            shared->ring.wait_for_load(taken);
            begin_products();
            UNROLL for (int slice = 0; slice < BOX / 16; slice++) {
                u64 a = operand<A_BY_TERM>(stage.a[warp / 4], slice), b = operand<B_BY_TERM>(stage.b[0], slice);
                multiply<WIDTH, B_BY_TERM, A_BY_TERM>(sums, a, b, slice > 0 || step > 0);
            }
            end_products();
            wait_for_products<1>();
            if (step > 0) shared->ring.release(taken - 1);
        }
        wait_for_products();
        shared->ring.release(taken - 1);
        pin<WIDTH>(sums);
        finish_rows<WIDTH>(p, tile.matrix * p.c.strides[1], tile.row + 16 * warp, tile.column, sums, shared->staging[warp]);
    }
}

KERNEL void __launch_bounds__(32 * (WARPS + 1), 1)
    gemm_hopper(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const Product p) {
    shared->ring.set_up(WARPS);
    publish_barriers();
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp < WARPS) multiply_tiles(p, warp);
    else if (threadIdx.x % 32 == 0) fetch_tiles(a, b, p);
}
