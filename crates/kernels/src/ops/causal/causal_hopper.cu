// The attention of causal.cu for long prompts on Hopper, for heads of 128.
//
// One warpgroup copies pages into shared memory. Two others take 64 query rows each, and while one of them works on its
// softmax the other has the tensor cores.
// target: sm_90a
// variant: ELEMENT=BF16 HEAD=128
// variant: ELEMENT=F16 HEAD=128
#include "forward_batch.cuh"
#include "pipeline.cuh"
#include "tiles.cuh"
#include "wgmma.cuh"

constexpr int KEYS = 2 * PAGE, TILES = KEYS / TILE, STAGES = 3, GROUP_THREADS = 128, MULTIPLYING_WARPS = 8;
// The 128-byte swizzle takes rows of 64 values, so a head is stored in two halves.
constexpr int HALF = 64;
typedef u16 Matrix[HEAD / HALF][KEYS][HALF];

struct Stage {
    Matrix keys, values;
};

struct Shared {
    Stage stages[STAGES];
    Barrier loaded[STAGES], multiplied[STAGES];
};
static_assert(HEAD == 128 && sizeof(Shared) == (192 << 10) + 48, "`HOPPER_SHARED_BYTES` in mod.rs");

extern __shared__ __align__(1024) Shared shared[];

// A block's rows: the query heads that share one key head, for some tokens of one sequence.
struct Task {
    Place place;
    int head, group, first_token, rows, first_row;

    INLINE Task(const Layer& layer) : head(blockIdx.x % (u32)layer.key_heads), group(layer.group()) {
        const i64 entry = layer.tiles + 3 * (blockIdx.x / (u32)layer.key_heads);
        first_token = layer.word(entry), rows = layer.word(entry + 1) * group, first_row = layer.word(entry + 2);
        place = layer.place(first_token);
    }

    // Rows past the end repeat the last one. What is computed from them is never stored.
    INLINE int visible(int row) const { return place.position + min(row, rows - 1) / group + 1; }
    INLINE int keys() const { return visible(first_row + MULTIPLYING_WARPS * TILE - 1); }
    INLINE i64 start_of(const Layer& layer, int row) const {
        return ((first_token + row / group) * layer.query_heads + head * group + row % group) * HEAD;
    }
};

// Keys past the end are zero, because the cache may hold anything there.
INLINE void fetch_pages(const Layer& layer) {
    const Task task(layer);
    const u16* keys = (const u16*)layer.cached(task.place, task.head, ELEMENT).data;
    const u16* values = (const u16*)layer.cached(task.place, layer.key_heads + task.head, ELEMENT).data;
    const int end = task.keys(), own_row = threadIdx.x % GROUP_THREADS / COPIES, copy = threadIdx.x % COPIES;
    // A thread's rows are eight apart, so the swizzle puts all its copies in the same columns.
    const int half = copy / 8, column = (copy % 8 ^ own_row) * VALUES_PER_COPY;
    for (int turn = 0; turn * KEYS < end; turn++) {
        Stage& stage = shared->stages[turn % STAGES];
        i64 slots[2];
        UNROLL for (int page = 0; page < 2; page++) slots[page] = layer.slot(task.place, min(turn * KEYS + page * (int)PAGE, end - 1) / PAGE * PAGE);
        shared->multiplied[turn % STAGES].wait(turn / STAGES - 1);
        UNROLL for (int page = 0; page < 2; page++) UNROLL for (int step = 0; step < PAGE; step += 8) {
            const int row = page * PAGE + step + own_row;
            const bool exists = turn * KEYS + row < end;
            const i64 from = (slots[page] + (exists ? step + own_row : 0)) * HEAD + copy * VALUES_PER_COPY;
            copy_async(&stage.keys[half][row][column], keys + from, exists);
            copy_async(&stage.values[half][row][column], values + from, exists);
        }
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&shared->loaded[turn % STAGES])) : "memory");
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

INLINE const Stage& loaded_stage(int turn) {
    shared->loaded[turn % STAGES].wait(turn / STAGES);
    publish_stores();
    return shared->stages[turn % STAGES];
}

// A descriptor counts in 16 bytes. The next 16 terms are 32 bytes along a key, and 16 rows down the values.
INLINE void start_scores(Scores (&scores)[TILES], const Rows& queries, const Matrix& keys) {
    UNROLL for (int slice = 0; slice < HEAD / 16; slice++) {
        const u64 b = descriptor(shared_address(keys[slice / 4]), 16, 1024, SWIZZLE_128) + 2 * (slice % 4);
        multiply<KEYS, false>(scores[0][0], queries[2 * slice], queries[2 * slice + 1], b, slice > 0);
    }
}

INLINE void start_sums(Sums& sums, const u32 (&weights)[TILES][2][2], const Matrix& values) {
    const u64 b = descriptor(shared_address(values), sizeof(values[0]), 1024, SWIZZLE_128);
    UNROLL for (int tile = 0; tile < TILES; tile++) multiply<HEAD, true>(sums[0], weights[tile][0], weights[tile][1], b + 128 * tile, true);
}

INLINE void attend_rows(const Layer& layer, const Buffer& queries, const Buffer& context, float to_log2, int warp) {
    const Task task(layer);
    const int lane = threadIdx.x % 32, own_row = task.first_row + warp * TILE + lane / 4, turns = (task.keys() + KEYS - 1) / KEYS;
    const int limits[2] = {task.visible(own_row), task.visible(own_row + 8)}, unmasked = task.visible(task.first_row);
    Rows own;
    UNROLL for (int half = 0; half < 2; half++) {
        const u32* row = (const u32*)queries.data + task.start_of(layer, min(own_row + 8 * half, task.rows - 1)) / 2 + lane % 4;
        UNROLL for (int i = 0; i < GROUPS; i++) own[i][half] = row[4 * i];
    }
    Sums sums = {};
    Scores scores[TILES] = {};
    float maxima[2] = {-INFINITY, -INFINITY}, totals[2] = {};

    // Turns the scores of `turn` into weights, once they are there.
    auto weigh_turn = [&](int turn, u32 (&weights)[TILES][2][2]) {
        pin<KEYS>(scores[0][0]), pin<HEAD>(sums[0]);
        if ((turn + 1) * KEYS > unmasked) UNROLL for (int i = 0; i < 8 * TILES; i++)
            if (turn * KEYS + i / 4 * 8 + lane % 4 * 2 + i % 2 >= limits[i / 2 % 2]) scores[i / 8][i / 4 % 2][i % 4] = -INFINITY;
        weigh(scores, sums, maxima, totals, to_log2);
        round(weights, scores);
        pin<HEAD>(sums[0]);
    };
    u32 weights[TILES][2][2];
    const Stage& first = loaded_stage(0);
    begin_products();
    start_scores(scores, own, first.keys);
    end_products(), wait_for_products();
    for (int turn = 0; turn + 1 < turns; turn++) {
        weigh_turn(turn, weights);
        const Stage& next = loaded_stage(turn + 1);
        begin_products();
        start_sums(sums, weights, shared->stages[turn % STAGES].values);
        start_scores(scores, own, next.keys);
        end_products(), wait_for_products();
        if (lane == 0) shared->multiplied[turn % STAGES].arrive();
    }
    weigh_turn(turns - 1, weights);
    begin_products();
    start_sums(sums, weights, shared->stages[(turns - 1) % STAGES].values);
    end_products(), wait_for_products();
    pin<HEAD>(sums[0]);

    UNROLL for (int half = 0; half < 2; half++) {
        const float inverse = 1 / row_sum(totals[half]);
        if (own_row + 8 * half >= task.rows) continue;
        const i64 start = task.start_of(layer, own_row + 8 * half) + lane % 4 * 2;
        UNROLL for (int i = 0; i < GROUPS; i++) {
            const float pair[2] = {sums[i][2 * half] * inverse, sums[i][2 * half + 1] * inverse};
            store(context, context.element == F32 ? F32 : ELEMENT, start + 8 * i, pair);
        }
    }
}

KERNEL void __launch_bounds__(3 * GROUP_THREADS, 1) attend_prompts(Layer layer, Buffer queries, Buffer context, float scale) {
    if (threadIdx.x < STAGES) {
        shared->loaded[threadIdx.x].set_up(GROUP_THREADS);
        shared->multiplied[threadIdx.x].set_up(MULTIPLYING_WARPS);
    }
    __syncthreads();
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp < MULTIPLYING_WARPS) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
        attend_rows(layer, queries, context, scale * LOG2_E, warp);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        fetch_pages(layer);
    }
}
