// A matrix product on `mma.sync`, which every GPU since Ampere has. It needs 96 KB of shared memory.
//
// A block takes a tile of 128 by 128, and each of its four warps a quarter. `A_BY_TERM` and `B_BY_TERM` say that an
// operand is stored with a row for each term of the sum.
// variant: ELEMENT=BF16 OUTPUT=BF16 A_BY_TERM=0 B_BY_TERM=0
// variant: ELEMENT=F16 OUTPUT=F32 A_BY_TERM=1 B_BY_TERM=1
#include "mma.cuh"
#include "product.cuh"

constexpr int SIDE = 2 * BOX, STAGES = 3, THREADS = 128, SLICES = BOX / 16;

// Rows in pieces of 16 bytes. Against bank conflicts, piece `i` of row `r` is at `i ^ r % 8`.
typedef uint4 Box[BOX][BOX / 8];

struct Stage {
    Box a[2], b[2];
};

extern __shared__ __align__(128) Stage stages[];

// One thread's share of copying an operand: the same piece of every sixteenth row, in both boxes.
template <bool BY_TERM> struct Fetcher {
    static constexpr int ROWS_AT_ONCE = THREADS / 8;
    const u16* next;
    i64 pitch;
    // From the thread's next piece to the ends of the stored matrix.
    int rows_left, columns_left;

    INLINE Fetcher(const View& view, u32 matrix, int first, int term) : pitch(view.strides[2]) {
        int row = (BY_TERM ? term : first) + threadIdx.x / 8, column = (BY_TERM ? first : term) + threadIdx.x % 8 * 8;
        next = (const u16*)view.buffer.data + offset(view, matrix, row, 0) + column;
        rows_left = (int)view.dims[2] - row;
        columns_left = (int)view.dims[3] - column;
    }

    // A step is fetched in `SLICES` parts, between the products. What lies outside the matrix becomes zero.
    INLINE void fetch(Box (&boxes)[2], int part) {
        const int row = threadIdx.x / 8 + part * ROWS_AT_ONCE, piece = threadIdx.x % 8 ^ threadIdx.x / 8 % 8;
        UNROLL for (int box = 0; box < 2; box++) {
            int down = part * ROWS_AT_ONCE + (BY_TERM ? 0 : box * BOX), along = BY_TERM ? box * BOX : 0;
            int bytes = down < rows_left ? 2 * max(min(columns_left - along, 8), 0) : 0;
            copy_bytes_async(&boxes[box][row][piece], next + down * pitch + along, bytes);
        }
        if (part < SLICES - 1) return;
        next += BY_TERM ? BOX * pitch : BOX;
        (BY_TERM ? rows_left : columns_left) -= BOX;
    }
};

// 16 terms of a box's 64 lines. Each 16 lines are four squares: both halves' first eight terms, then their others.
template <bool BY_TERM> INLINE void load_slice(u32 (&squares)[4][4], const Box& box, int slice) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int lines = 0; lines < 4; lines++) {
        if (BY_TERM) LOAD_MATRICES_4(".trans", squares[lines], &box[16 * slice + lane / 16 * 8 + lane % 8][(2 * lines + lane / 8 % 2) ^ lane % 8]);
        else LOAD_MATRICES_4("", squares[lines], &box[16 * lines + lane % 16][(2 * slice + lane / 16) ^ lane % 8]);
    }
}

template <int PENDING> INLINE void wait_for_stages() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
    __syncthreads();
}

KERNEL void __launch_bounds__(THREADS, 2) gemm_portable(const Product p) {
    const Tile<SIDE, SIDE> tile(p, blockIdx.x);
    const int warp = threadIdx.x / 32;
    Fetcher<A_BY_TERM> a_fetcher(p.a, tile.matrix / (u32)p.splits, tile.row, tile.first_step * BOX);
    Fetcher<B_BY_TERM> b_fetcher(p.b, tile.matrix / (u32)p.splits, tile.column, tile.first_step * BOX);
    auto fetch = [&](int step, int slot, int part) {
        if (step < tile.steps) {
            a_fetcher.fetch(stages[slot].a, part);
            b_fetcher.fetch(stages[slot].b, part);
        }
        if (part == SLICES - 1) asm volatile("cp.async.commit_group;" ::: "memory");
    };
    UNROLL for (int step = 0; step < STAGES - 1; step++) UNROLL for (int part = 0; part < SLICES; part++) fetch(step, step, part);

    // The next slice is loaded while this one is multiplied.
    u32 a[2][4][4], b[2][4][4];
    auto load_slices = [&](int slot, int slice) {
        load_slice<A_BY_TERM>(a[slice % 2], stages[slot].a[warp / 2], slice);
        load_slice<B_BY_TERM>(b[slice % 2], stages[slot].b[warp % 2], slice);
    };
    float sums[4][8][4] = {};
    wait_for_stages<STAGES - 2>();
    load_slices(0, 0);
    int slot = 0, free_slot = STAGES - 1;
    #pragma unroll 1
    for (int step = 0; step < tile.steps; step++) {
        UNROLL for (int slice = 0; slice < SLICES; slice++) {
            fetch(step + STAGES - 1, free_slot, slice);
            if (slice == SLICES - 1) {
                // Every warp has its last slice in registers by now, so the stage is free.
                wait_for_stages<STAGES - 2>();
                free_slot = slot;
                slot = slot == STAGES - 1 ? 0 : slot + 1;
            }
            if (slice < SLICES - 1 || step + 1 < tile.steps) load_slices(slot, (slice + 1) % SLICES);
            UNROLL for (int rows = 0; rows < 4; rows++) UNROLL for (int group = 0; group < 8; group++) {
                const u32 (&left)[4] = a[slice % 2][rows], (&right)[4] = b[slice % 2][group / 2];
                mma16(sums[rows][group], {left[0], left[1]}, {left[2], left[3]}, right[group % 2], right[2 + group % 2]);
            }
        }
    }

    // The last wait above left nothing to copy or to read, so the stages can serve for staging.
    const i64 start = offset(p.c, tile.matrix, 0, 0);
    UNROLL for (int rows = 0; rows < 4; rows++)
        finish_rows<BOX>(p, start, tile.row + warp / 2 * BOX + 16 * rows, tile.column + warp % 2 * BOX, sums[rows][0], ((Staging*)stages)[warp]);
}
