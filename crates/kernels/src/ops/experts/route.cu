// The twin of the CPU code in route.rs.
#include "common.cuh"

// The twin of the limit in route.rs.
constexpr int MAX_EXPERTS = 4096, THREADS = 1024;

// The order of these integers is that of the floats.
INLINE int rank_of(float logit) {
    const int bits = __float_as_int(logit);
    return bits < 0 ? bits ^ 0x7fffffff : bits;
}

// A warp finds a token's likeliest experts, one after the other, and counts a visit for each. The first wins a tie.
INLINE void choose(const float* logits, int experts, int top, bool renormalise, u32* choices, float* shares, u32* counts) {
    const int lane = threadIdx.x % 32;
    int last_rank = 0x7fffffff, last = -1;
    float largest = 0, chosen_total = 0;
    for (int slot = 0; slot < top; slot++) {
        int best_rank = (int)0x80000000, best = MAX_EXPERTS;
        for (int expert = lane; expert < experts; expert += 32) {
            const int rank = rank_of(logits[expert]);
            const bool is_left = rank < last_rank || rank == last_rank && expert > last;
            if (is_left && (rank > best_rank || best == MAX_EXPERTS)) best_rank = rank, best = expert;
        }
        last_rank = __reduce_max_sync(~0u, best_rank);
        last = __reduce_min_sync(~0u, best_rank == last_rank ? best : MAX_EXPERTS);
        if (slot == 0) largest = logits[last];
        const float weight = expf(logits[last] - largest);
        chosen_total += weight;
        if (lane == slot % 32) choices[slot] = last, shares[slot] = weight, atomicAdd(counts + last, 1);
    }
    // The difference is 0, or NaN if a logit is not finite.
    float all = 0, spoilt = 0;
    for (int expert = lane; expert < experts; expert += 32) all += expf(logits[expert] - largest), spoilt += logits[expert] - logits[expert];
    const float total = (renormalise ? chosen_total : warp_sum(all)) + warp_sum(spoilt);
    for (int slot = lane; slot < top; slot += 32) shares[slot] /= total;
}

// The sum of `value` over the lanes before this one.
INLINE u32 sum_before(u32 value) {
    u32 sum = value;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const u32 other = __shfl_up_sync(~0u, sum, distance);
        if (threadIdx.x % 32 >= distance) sum += other;
    }
    return sum - value;
}

// One block routes all tokens. The order of an expert's visits may vary, and no result depends on it.
KERNEL void __launch_bounds__(THREADS) route(Buffer logits, Buffer choices, Buffer shares, Buffer order, Buffer tiles, i64 experts, i64 top, i64 renormalise, i64 height) {
    // Each expert's visits, and then where its next one goes in the order.
    __shared__ u32 counts[MAX_EXPERTS];
    let_next_kernel_start();
    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) counts[expert] = 0;
    __syncthreads();
    wait_for_earlier_kernels();
    u32 *const chosen = (u32*)choices.data, *const entries = (u32*)tiles.data;
    for (i64 token = threadIdx.x / 32; token * top < choices.len; token += blockDim.x / 32)
        choose((const float*)logits.data + token * experts, experts, top, renormalise, chosen + token * top, (float*)shares.data + token * top, counts);
    __syncthreads();

    if (threadIdx.x < 32) {
        const int each = ((int)experts + 31) / 32, begin = threadIdx.x * each, end = min(begin + each, (int)experts);
        const u32 most = height;
        u32 own_visits = 0, own_tiles = 0;
        for (int expert = begin; expert < end; expert++) own_visits += counts[expert], own_tiles += (counts[expert] + most - 1) / most;
        u32 first = sum_before(own_visits), tile = sum_before(own_tiles);
        for (int expert = begin; expert < end; expert++) {
            const u32 count = counts[expert];
            for (u32 done = 0; done < count; done += most, tile++)
                entries[3 * tile] = expert, entries[3 * tile + 1] = first + done, entries[3 * tile + 2] = min(most, count - done);
            counts[expert] = first, first += count;
        }
        for (int index = 3 * __shfl_sync(~0u, tile, 31) + threadIdx.x; index < tiles.len; index += 32) entries[index] = 0;
    }
    __syncthreads();
    for (int visit = threadIdx.x; visit < choices.len; visit += blockDim.x) ((u32*)order.data)[atomicAdd(counts + chosen[visit], 1)] = visit;
}

// A thread takes one value of the result.
KERNEL void mix_experts(Buffer residual, Buffer outputs, Buffer shares, Buffer y, i64 width, i64 top) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const i64 index = thread_index(), token = index / width, column = index - token * width;
    if (index >= y.len) return;
    float sum = ((const float*)residual.data)[index];
    #pragma unroll 8
    for (i64 visit = token * top; visit < (token + 1) * top; visit++)
        sum += ((const float*)shares.data)[visit] * ((const float*)outputs.data)[visit * width + column];
    ((float*)y.data)[index] = sum;
}
