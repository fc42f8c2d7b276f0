// What the kernels for long sequences on Hopper share.
//
// A block stays on its multiprocessor and takes tasks in turn. In a task, each of `WARPS` warps keeps 16 rows of `OWN`
// matrices of one head in registers, and two others pass through shared memory, `CHUNK` at a time. One thread asks the
// copy engine for them, and so runs ahead into the next task. A sequence's last stage has `LAST_TILES` tiles.
#pragma once
#include "pipeline.cuh"
#include "warp.cuh"
#include "wgmma.cuh"

constexpr int WARPGROUPS = WARPS / 4, THREADS = 32 * (WARPS + 4);
// The 128-byte swizzle takes rows of 64 values.
constexpr int SPAN = 64, BOXES = (HEAD + SPAN - 1) / SPAN, SLICES = (HEAD + 15) / 16;

// `Rows` in whole slices of 16 columns. An odd last group is there twice, and the second time meets zeros.
typedef u32 Slices[2 * SLICES][2];

// Rows of a head, in boxes of `SPAN` columns. The copy engine fills what is past the head or the sequence with zeros.
struct Matrix {
    u16 boxes[BOXES][CHUNK][SPAN];

    // Starts `scores = own rowsᵀ`, for the first `COUNT` tiles.
    template <int COUNT> INLINE void multiply_transposed(Scores (&scores)[COUNT], const Slices& own) const {
        const u64 start = descriptor(shared_address(boxes), 16, 1024, SWIZZLE_128);
        UNROLL for (int slice = 0; slice < SLICES; slice++) {
            const int column = 16 * slice, bytes = column / SPAN * sizeof(boxes[0]) + column % SPAN * sizeof(u16);
            multiply<COUNT * TILE, false>(scores[0][0], own[2 * slice], own[2 * slice + 1], start + bytes / 16, slice > 0);
        }
    }

    // Starts `sums += weights rows`.
    template <int COUNT> INLINE void accumulate(Sums& sums, const u32 (&weights)[COUNT][2][2]) const {
        const u64 start = descriptor(shared_address(boxes), sizeof(boxes[0]), 1024, SWIZZLE_128);
        UNROLL for (int tile = 0; tile < COUNT; tile++)
            multiply<HEAD, true>(sums[0], weights[tile][0], weights[tile][1], start + tile * TILE * sizeof(boxes[0][0]) / 16, true);
    }
};

struct alignas(1024) Stage {
    Matrix first, second;
    float2 row_terms[CHUNK];
};

typedef u16 Tiles[WARPS][TILE][PITCH];

// As in launch.rs.
constexpr int SHARED_BYTES = 227 << 10, STAGES = (SHARED_BYTES - 1024 - (OWN + 1) * sizeof(Tiles)) / sizeof(Stage);

struct Shared {
    Stage stages[STAGES];
    // The next task's own rows, and the last one's results.
    Tiles coming[OWN], staging;
    // Every lane reads row terms, and racecheck reports those reads if one lane arrives for its whole warp.
    Ring<STAGES, HAS_ROW_TERMS ? 32 : 1> ring;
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

// One of the matrices that pass through: `map` is `[batch, tokens, parts * heads, HEAD]`.
struct Origin {
    const TensorMap& map;
    int part;

    INLINE void fetch(Matrix& matrix, const Task& task, int token, Barrier& loaded) const {
        const int sequence = task.head() / task.heads, head = part * task.heads + task.head() % task.heads;
        #pragma unroll 1
        for (int box = 0; box < BOXES; box++) copy_box(matrix.boxes[box], map, {sequence, token, head, box * SPAN}, loaded);
    }
};

INLINE void fetch_stages(Task task, const Origin& first, const Origin& second, const float2* row_terms) {
    const int padded = (task.tokens + TILE - 1) / TILE * TILE;
    for (u32 passed = 0; task.exists(); task = task.next()) {
        #pragma unroll 1
        for (int token = 0; token < task.tokens; token += CHUNK, passed++) {
            Stage& stage = shared->stages[passed % STAGES];
            const int term_bytes = HAS_ROW_TERMS ? min(CHUNK, padded - token) * sizeof(float2) : 0;
            Barrier& loaded = shared->ring.begin_load(passed, 2 * sizeof(Matrix) + term_bytes);
            first.fetch(stage.first, task, token, loaded);
            second.fetch(stage.second, task, token, loaded);
            if (HAS_ROW_TERMS) copy_run(stage.row_terms, row_terms + (i64)task.head() * padded + token, term_bytes, loaded);
        }
    }
}

// Gives each warp its role: `work(warp)` for those that multiply.
template <typename Work> INLINE void run_block(const Task& task, const Origin& first, const Origin& second, const float2* row_terms, Work work) {
    shared->ring.set_up(WARPS);
    publish_barriers();
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp < WARPS) {
        take_registers<WARPGROUPS>();
        work(warp);
    } else {
        give_registers<WARPGROUPS>();
        if (threadIdx.x == 32 * WARPS) fetch_stages(task, first, second, row_terms);
    }
}

// Starts copying the warp's rows of `matrix`. Rows past the end repeat the last one.
INLINE void fetch_own(int own, const u16* matrix, u32 pitch, const Place& place) {
    UNROLL for (int first = 0; first < TILE * COPIES; first += 32) {
        const u32 copy = first + place.lane, row = copy / COPIES, column = copy % COPIES * VALUES_PER_COPY;
        const u16* source = matrix + (i64)min(place.first_row + row, place.tokens - 1) * pitch + column;
        if (row < TILE) copy_async(&shared->coming[own][threadIdx.x / 32][row][column], source, true);
    }
}

// Moves the rows that were fetched to registers.
template <typename... All> INLINE void take_own(All&... all) {
    const int lane = threadIdx.x % 32;
    auto take = [&](Slices& rows, const u16 (&tile)[TILE][PITCH]) {
        UNROLL for (int slice = 0; slice < SLICES; slice++)
            LOAD_MATRICES_4("", ((u32*)rows[2 * slice]), &tile[lane % 16][8 * min(2 * slice + lane / 16, GROUPS - 1)]);
    };
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
    int own = 0;
    (take(all, shared->coming[own++][threadIdx.x / 32]), ...);
    __syncwarp();
}

// A warp's products with one stage: its scores, and in the backward pass their gradients.
template <int COUNT, bool LAST> struct Chunk {
    static constexpr bool IS_LAST = LAST;
    Scores scores[COUNT], grads[COUNT];
};

// A multiplying warp's way through the stages.
struct Reader {
    u32 passed = 0;

    // Goes through a task of at least two stages. `score(stage, chunk)` starts a chunk's products. `use(stage, chunk)` works
    // on them and starts the products that consume them, which run together with the next chunk's.
    template <typename Score, typename Use> INLINE void read(const Task& task, int warp, Score score, Use use) {
        if (task.first_row(warp / 4 * 4) >= task.tokens) return skip(task);
        // Were both in the same registers, ptxas might run the products one by one.
        Chunk<CHUNK / TILE, false> whole;
        Chunk<LAST_TILES, true> last;
        auto step = [&](auto& next) {
            shared->ring.wait_for_load(passed + 1);
            use(stage(0), whole);
            score(stage(1), next);
            finish_stage();
        };
        shared->ring.wait_for_load(passed);
        begin_products();
        score(stage(0), whole);
        end_products(), wait_for_products();
        #pragma unroll 1
        for (int left = task.stages(); left > 2; left--) step(whole);
        step(last);
        use(stage(0), last);
        finish_stage();
    }

    INLINE const Stage& stage(int ahead) const { return shared->stages[(passed + ahead) % STAGES]; }

    INLINE void finish_stage() {
        end_products(), wait_for_products();
        shared->ring.release(passed++);
    }

    // For a warpgroup whose rows are all past the end.
    INLINE void skip(const Task& task) {
        #pragma unroll 1
        for (int left = task.stages(); left > 0; left--) {
            shared->ring.wait_for_load(passed);
            shared->ring.release(passed++);
        }
    }
};
