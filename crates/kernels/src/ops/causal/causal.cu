// Causal attention on `mma.sync`. A warp keeps 16 query rows in registers, and one head's keys and values stream past
// through two stages of shared memory, 70 KB at most.
// variant: ELEMENT=BF16 HEAD=128 WARPS=6
// variant: ELEMENT=BF16 HEAD=128 WARPS=4
// variant: ELEMENT=F16 HEAD=24 WARPS=4
// variant: ELEMENT=F32 HEAD=128 WARPS=8
#include "forward_batch.cuh"
#include "splits.cuh"

constexpr int THREADS = 32 * WARPS, TILES = CHUNK / TILE;
static_assert(PAGE % CHUNK == 0, "a chunk lies in one page");
// A larger grid hides the wait for its first keys behind its other blocks.
constexpr int PREFETCHING_BLOCKS = 512;

struct Stage {
    Value keys[CHUNK][PITCH], values[CHUNK][PITCH];
};

extern __shared__ __align__(16) Stage stages[];

KERNEL void __launch_bounds__(THREADS, TF32 ? 1 : 12 / WARPS) attend(Layer layer, Buffer queries, Buffer context, Buffer parts, i64 splits, float scale) {
    let_next_kernel_start();
    const u32 head = blockIdx.x % (u32)layer.key_heads, task = blockIdx.x / (u32)layer.key_heads, split = task % (u32)splits;
    const i64 entry = layer.tiles + 3 * (task / (u32)splits);
    const int lane = threadIdx.x % 32, group = layer.group(), first_token = layer.word(entry), rows = layer.word(entry + 1) * group;
    const Place place = layer.place(first_token);
    const int block_row = layer.word(entry + 2), first_row = block_row + threadIdx.x / 32 * TILE, start = place.position;
    // Rows past the end repeat the last one. What is computed from them is never stored.
    auto visible = [&](int row) { return start + min(row, rows - 1) / group + 1; };
    auto head_index = [&](int row) { return (first_token + row / group) * layer.query_heads + head * group + row % group; };

    const int seen = visible(block_row + WARPS * TILE - 1), share = keys_per_split(place.end, splits);
    const int begin = split * share, end = min(seen, begin + share);
    if (begin >= end) return;
    const Value* keys = (const Value*)layer.cached(place, head, ELEMENT).data;
    const Value* values = (const Value*)layer.cached(place, layer.key_heads + head, ELEMENT).data;
    // Looked up a chunk ahead, so that no copy waits for the table.
    u32 next_slot = layer.slot(place, begin);
    // Keys past the end are zero, because the cache may hold anything there.
    auto fetch = [&](int first) {
        Stage& stage = stages[first / CHUNK % 2];
        const i64 from = (i64)next_slot * HEAD;
        #pragma unroll 1
        for (u32 index = threadIdx.x; index < CHUNK * COPIES; index += THREADS) {
            const int row = index / COPIES, column = index % COPIES * VALUES_PER_COPY;
            const bool exists = first + row < end;
            const u32 offset = exists ? index * VALUES_PER_COPY : 0;
            copy_async(&stage.keys[row][column], keys + from + offset, exists);
            copy_async(&stage.values[row][column], values + from + offset, exists);
        }
        if (first + CHUNK < end) next_slot = layer.slot(place, first + CHUNK);
    };
    const int limits[2] = {visible(first_row + lane / 4), visible(first_row + lane / 4 + 8)};
    const int unmasked = visible(first_row), warp_end = first_row < rows ? visible(first_row + TILE - 1) : 0;
    // The weights have pushed the cache out of L2 since the last token.
    constexpr int LINE = 64 / sizeof(Value);
    for (int first = begin; gridDim.x <= PREFETCHING_BLOCKS && first < min(end, begin + 2 * CHUNK); first += CHUNK) {
        const i64 from = layer.slot(place, first) * HEAD, len = min(CHUNK, end - first) * HEAD;
        for (int at = LINE * threadIdx.x; at < len; at += LINE * THREADS) prefetch(keys + from + at), prefetch(values + from + at);
    }
    wait_for_earlier_kernels();
    fetch(begin);
    Rows own;
    UNROLL for (int half = 0; half < 2; half++) {
        const Pair* row = (const Pair*)queries.data + head_index(min(first_row + lane / 4 + 8 * half, rows - 1)) * (HEAD / 2) + lane % 4;
        UNROLL for (int i = 0; i < GROUPS; i++) own[i][half] = row[4 * i];
    }

    Sums sums = {};
    float to_log2 = scale * LOG2_E, maxima[2] = {-INFINITY, -INFINITY}, totals[2] = {};
    for (int first = begin; first < end; first += CHUNK) {
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
        if (first + CHUNK < end) fetch(first + CHUNK);
        if (first >= warp_end) continue;
        const Stage& stage = stages[first / CHUNK % 2];
        Scores scores[TILES];
        UNROLL for (int t = 0; t < TILES; t++) multiply_transposed(scores[t], own, stage.keys + t * TILE);
        if (first + CHUNK > unmasked) UNROLL for (int i = 0; i < 8 * TILES; i++)
            if (first + i / 4 * 8 + lane % 4 * 2 + i % 2 >= limits[i / 2 % 2]) scores[i / 8][i / 4 % 2][i % 4] = -INFINITY;
        weigh(scores, sums, maxima, totals, to_log2);
        UNROLL for (int t = 0; t < TILES; t++) accumulate(sums, scores[t], stage.values + t * TILE);
    }

    UNROLL for (int half = 0; half < 2; half++) {
        int row = first_row + lane / 4 + 8 * half;
        float total = row_sum(totals[half]), inverse = 1 / total;
        if (row >= rows) continue;
        if (splits > 1) {
            float2* part = (float2*)parts.data + (head_index(row) * splits + split) * (PART / 2);
            UNROLL for (int i = 0; i < GROUPS; i++) part[4 * i + lane % 4] = {sums[i][2 * half], sums[i][2 * half + 1]};
            if (lane % 4 == 0) part[HEAD / 2] = {maxima[half], total};
        } else UNROLL for (int i = 0; i < GROUPS; i++) {
            float pair[2] = {sums[i][2 * half] * inverse, sums[i][2 * half + 1] * inverse};
            store(context, context.element == F32 ? F32 : ELEMENT, head_index(row) * HEAD + 8 * i + lane % 4 * 2, pair);
        }
    }
}

// A block takes one head of one token, and a lane weighs one split.
KERNEL void merge_splits(Layer layer, Buffer parts, Buffer context, i64 splits) {
    let_next_kernel_start();
    const Place place = layer.place(blockIdx.x / (u32)layer.query_heads);
    int seen = place.position + 1, share = keys_per_split(place.end, splits);
    int used = (seen + share - 1) / share, lane = threadIdx.x % 32, column = min(threadIdx.x, HEAD - 1);
    const float* first = (const float*)parts.data + blockIdx.x * splits * PART;
    wait_for_earlier_kernels();
    float2 own = lane < used ? *(const float2*)(first + lane * PART + HEAD) : float2{-INFINITY, 0};
    float values[32], sum = 0;
    UNROLL for (int split = 0; split < 32; split++) values[split] = split < used ? first[split * PART + column] : 0;
    float weight = fast_exp2(own.x - warp_max(own.x)), total = warp_sum(weight * own.y);
    UNROLL for (int split = 0; split < 32; split++) sum += __shfl_sync(~0u, weight, split) * values[split];
    if (threadIdx.x < HEAD) set(context, blockIdx.x * HEAD + column, sum / total);
}
