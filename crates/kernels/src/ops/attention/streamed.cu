// The forward kernel of attention.cu for long sequences on Hopper.
//
// A block stays on its multiprocessor and takes tasks in turn. In a task, each of `WARPS` warps keeps 16 queries of one
// head in registers, and the keys and values pass through shared memory, `CHUNK` at a time. One thread asks the copy
// engine for them, and so runs ahead into the next task. A sequence's last stage has `LAST_TILES` tiles.
// target: sm_90a
// variant: ELEMENT=BF16 HEAD=72 SPAN=64 LAST_TILES=1
// variant: ELEMENT=BF16 HEAD=64 SPAN=64 LAST_TILES=2
// variant: ELEMENT=F16 HEAD=32 SPAN=64 LAST_TILES=4
#include "boxes.cuh"

// As in launch.rs.
constexpr int WARPS = 12;
constexpr int STAGES = 5;

// `Rows` in whole slices of 16 columns. An odd last group is there twice, and the second time meets zeros.
typedef u32 Slices[2 * SLICES][2];

struct Stage {
    Matrix keys, values;
};

struct Shared {
    Stage stages[STAGES];
    // The next task's queries, and the last one's results.
    Staging coming[WARPS], staging[WARPS];
    Ring<STAGES> ring;
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

extern __shared__ __align__(1024) Shared shared[];

// This block's tasks in turn. Neighbouring blocks take the same head, so its matrices are read from memory once.
struct Task {
    int tokens, heads;
    u32 parts, count, index;

    INLINE Task(i64 batch, i64 tokens, i64 heads)
        : tokens(tokens), heads(heads), parts(((u32)tokens + WARPS * TILE - 1) / (WARPS * TILE)), count(batch * heads * parts), index(blockIdx.x) {}
    INLINE bool exists() const { return index < count; }
    INLINE u32 head() const { return index / parts; }
    INLINE int first_row(int warp) const { return (index % parts * WARPS + warp) * TILE; }
    INLINE Place place(int warp) const { return Place(tokens, heads, head(), first_row(warp)); }
    INLINE int stages() const { return (tokens + CHUNK - 1) / CHUNK; }

    INLINE Task next() const {
        Task task = *this;
        task.index += gridDim.x;
        return task;
    }
};

INLINE void fetch_stages(Task task, const TensorMap& qkv) {
    for (u32 passed = 0; task.exists(); task = task.next()) {
        #pragma unroll 1
        for (int token = 0; token < task.tokens; token += CHUNK, passed++) {
            Stage& stage = shared->stages[passed % STAGES];
            Barrier& loaded = shared->ring.begin_load(passed, sizeof(Stage));
            stage.keys.fetch(qkv, 1, task.head(), task.heads, token, loaded);
            stage.values.fetch(qkv, 2, task.head(), task.heads, token, loaded);
        }
    }
}

// Starts copying the warp's queries. Rows past the end repeat the last one.
INLINE void fetch_queries(Staging& coming, const Buffer& qkv, const Place& place) {
    UNROLL for (int first = 0; first < TILE * COPIES; first += 32) {
        const u32 copy = first + place.lane, row = copy / COPIES, column = copy % COPIES * VALUES_PER_COPY;
        const u16* source = place.matrix(qkv, 3, 0) + (i64)min(place.first_row + row, place.tokens - 1) * (u32)(3 * place.width) + column;
        if (row < TILE) copy_async(&coming[row][column], source, true);
    }
}

// Moves the queries that were fetched to registers.
INLINE void take_queries(Slices& queries, const Staging& coming) {
    const int lane = threadIdx.x % 32;
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
    UNROLL for (int slice = 0; slice < SLICES; slice++)
        LOAD_MATRICES_4("", ((u32*)queries[2 * slice]), &coming[lane % 16][8 * min(2 * slice + lane / 16, GROUPS - 1)]);
    __syncwarp();
}

// A multiplying warp's way through the stages.
struct Reader {
    u32 passed = 0;

    // Goes through a task of at least two stages. A stage's products with the values run together with the next one's scores.
    INLINE void attend(Softmax& softmax, const Slices& queries, int stages, float to_log2, const Place& place) {
        // Were both in the same registers, ptxas might run the products one by one.
        Scores whole[CHUNK / TILE], last[LAST_TILES];
        auto step = [&](auto& next) {
            shared->ring.wait_for_load(passed + 1);
            use(softmax, whole, to_log2);
            score(next, queries, stage(1).keys);
            finish_stage();
        };
        shared->ring.wait_for_load(passed);
        begin_products();
        score(whole, queries, stage(0).keys);
        end_products(), wait_for_products();
        #pragma unroll 1
        for (int left = stages; left > 2; left--) step(whole);
        step(last);
        pin<LAST_TILES * TILE>(last[0][0]);
        mask_past_the_end(last[LAST_TILES - 1], place.padded() - TILE, place);
        use(softmax, last, to_log2);
        finish_stage();
        pin<HEAD>(softmax.context[0]);
    }

    // For a warpgroup whose rows are all past the end.
    INLINE void skip(int stages) {
        #pragma unroll 1
        for (int left = stages; left > 0; left--) {
            shared->ring.wait_for_load(passed);
            shared->ring.release(passed++);
        }
    }

    // Starts `scores = queries keysᵀ`.
    template <int COUNT> static INLINE void score(Scores (&scores)[COUNT], const Slices& queries, const Matrix& keys) {
        UNROLL for (int slice = 0; slice < SLICES; slice++)
            multiply<COUNT * TILE, false>(scores[0][0], queries[2 * slice], queries[2 * slice + 1], keys.columns(slice), slice > 0);
    }

    // Turns the scores into weights, and starts their product with the values.
    template <int COUNT> INLINE void use(Softmax& softmax, Scores (&scores)[COUNT], float to_log2) const {
        pin<COUNT * TILE>(scores[0][0]), pin<HEAD>(softmax.context[0]);
        softmax.weigh(scores, to_log2);
        u32 weights[COUNT][2][2];
        round(weights, scores), pin<HEAD>(softmax.context[0]);
        begin_products();
        stage(0).values.accumulate(softmax.context, weights);
    }

    INLINE const Stage& stage(int ahead) const { return shared->stages[(passed + ahead) % STAGES]; }

    INLINE void finish_stage() {
        end_products(), wait_for_products();
        shared->ring.release(passed++);
    }
};

KERNEL void __launch_bounds__(32 * (WARPS + 4), 1) attention(
    const __grid_constant__ TensorMap qkv_map, Buffer qkv, Buffer output, Buffer log_sums, i64 tokens, i64 heads, float scale, i64 batch) {
    shared->ring.set_up(WARPS);
    publish_barriers();
    Task task(batch, tokens, heads);
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp >= WARPS) {
        give_registers<WARPS / 4>();
        if (warp == WARPS && is_elected()) fetch_stages(task, qkv_map);
        return;
    }
    take_registers<WARPS / 4>();
    fetch_queries(shared->coming[warp], qkv, task.place(warp));
    for (Reader reader; task.exists(); task = task.next()) {
        Slices queries;
        take_queries(queries, shared->coming[warp]);
        if (task.next().exists()) fetch_queries(shared->coming[warp], qkv, task.next().place(warp));
        if (task.first_row(warp / 4 * 4) >= task.tokens) {
            reader.skip(task.stages());
            continue;
        }
        const Place place = task.place(warp);
        Softmax softmax;
        reader.attend(softmax, queries, task.stages(), scale * LOG2_E, place);
        if (place.active()) store_rows(place.matrix(output, 1, 0), place.width, softmax.context, softmax.finish(log_sums, place), shared->staging[warp], place);
    }
}
