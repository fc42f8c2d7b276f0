// Up to 32 tokens times 16-bit weights, on Hopper.
//
// With so many tokens the input is too large for every block to read. So a block takes 128 rows, or 64 of each matrix
// with a gate, and the blocks of a cluster share out the columns and add their sums in each other's shared memory.
// target: sm_90a
// variant: ELEMENT=BF16 SPLITS=6
// variant: ELEMENT=F16 SPLITS=1
#include "operands.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

constexpr int BOX = 64, TOKENS = 32, STAGES = 3, THREADS = 160;

struct Stage {
    u16 weights[2][BOX][BOX], input[TOKENS][BOX];
};

struct Shared {
    union {
        Stage stages[STAGES];
        float sums[2][TOKENS][BOX + 4];
    };
    Barrier loaded[STAGES], multiplied[STAGES];
};

extern __shared__ __align__(1024) Shared shared[];

INLINE void cluster_meets() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Adds four sums from every block of the cluster, always in the same order.
INLINE void add_splits(const float* own, float (&totals)[4]) {
    UNROLL for (int rank = 0; rank < SPLITS; rank++) {
        float4 part;
        asm volatile("{ .reg .b32 far; mapa.shared::cluster.u32 far, %4, %5; ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [far]; }"
                     : "=f"(part.x), "=f"(part.y), "=f"(part.z), "=f"(part.w) : "r"(shared_address(own)), "r"(rank));
        totals[0] += part.x, totals[1] += part.y, totals[2] += part.z, totals[3] += part.w;
    }
}

KERNEL void __cluster_dims__(SPLITS) __launch_bounds__(THREADS) project_batch(
    const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap up, const __grid_constant__ TensorMap input, const Operands p) {
    let_next_kernel_start();
    const int rows = p.weights[0].rows, height = p.gated ? BOX : 2 * BOX, top = blockIdx.x / SPLITS * height, rank = blockIdx.x % SPLITS;
    const int all_steps = ((int)p.weights[0].columns + BOX - 1) / BOX, first = all_steps * rank / SPLITS, steps = all_steps * (rank + 1) / SPLITS - first;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    if (threadIdx.x < STAGES) shared->loaded[threadIdx.x].set_up(1), shared->multiplied[threadIdx.x].set_up(4);
    publish_barriers();

    // Four warps multiply, and a fifth asks for the operands: for the first weights while the kernel before still runs.
    float sums[2][TOKENS / 2] = {};
    if (warp < 4) {
        for (int step = 0; step < steps; step++) {
            const Stage& stage = shared->stages[step % STAGES];
            auto operand = [](const void* box) { return descriptor(shared_address(box), 16, 1024, SWIZZLE_128); };
            shared->loaded[step % STAGES].wait(step / STAGES);
            pin<2 * TOKENS>(sums[0]), begin_products();
            UNROLL for (int i = 0; i < BOX / 16; i++) UNROLL for (int half = 0; half < 2; half++)
                multiply<TOKENS, false>(sums[half], operand(stage.weights[half]) + 2 * i, operand(stage.input) + 2 * i, true);
            end_products(), wait_for_products(), pin<2 * TOKENS>(sums[0]);
            if (lane == 0) shared->multiplied[step % STAGES].arrive();
        }
    } else if (lane == 0) {
        auto fetch_weights = [&](int step) {
            Barrier& loaded = shared->loaded[step % STAGES];
            loaded.arrive_and_announce(sizeof(Stage));
            copy_box(shared->stages[step % STAGES].weights[0], weights, top, (first + step) * BOX, loaded);
            copy_box(shared->stages[step % STAGES].weights[1], up, top + height - BOX, (first + step) * BOX, loaded);
        };
        for (int step = 0; step < min(steps, STAGES); step++) fetch_weights(step);
        wait_for_earlier_kernels();
        for (int step = 0; step < steps; step++) {
            if (step >= STAGES) shared->multiplied[step % STAGES].wait(step / STAGES - 1), fetch_weights(step);
            copy_box(shared->stages[step % STAGES].input, input, 0, (first + step) * BOX, shared->loaded[step % STAGES]);
        }
    }
    __syncthreads();
    wait_for_earlier_kernels();
    if (warp < 4) UNROLL for (int i = 0; i < TOKENS; i++)
        shared->sums[i / 16][i % 16 / 4 * 8 + lane % 4 * 2 + i % 2][16 * warp + lane / 4 + i / 2 % 2 * 8] = sums[i / 16][i % 16];
    cluster_meets();

    for (int index = 4 * (rank * THREADS + threadIdx.x); index < p.tokens * height; index += 4 * SPLITS * THREADS) {
        int token = index / height, line = index % height;
        float products[4] = {}, ups[4] = {}, added[4];
        UNROLL for (int i = 0; i < 4; i++) added[i] = p.added(token, min(top + line + i, rows - 1));
        add_splits(&shared->sums[line / BOX][token][line % BOX], products);
        if (p.gated) add_splits(&shared->sums[1][token][line], ups);
        UNROLL for (int i = 0; i < 4; i++) if (top + line + i < rows) p.finish(token, top + line + i, products[i], ups[i], added[i]);
    }
    // No block may end while another reads its sums.
    cluster_meets();
}
