#include "forward_batch.cuh"

// The twin of `Check` in spot_check.rs.
struct Check {
    Layer layer;
    Buffer queries, context;
    i64 label;
    u64 seed;
    float scale, of_terms, of_scores, floor;
};
TWIN(Check, 160, AT(layer, 0) && AT(queries, 80) && AT(context, 104) && AT(label, 128) && AT(seed, 136) &&
     AT(scale, 144) && AT(of_terms, 148) && AT(of_scores, 152) && AT(floor, 156));

// A block recomputes eight columns of one head of one token with scalar code, and a thread takes a key at a time.
template <Element ELEMENT> INLINE bool is_right(const Check& check, u32 sample, float (&query)[128], float (&maxima)[32], float (&scratch)[32][17]) {
    const auto& [layer, queries, context, label, seed, scale, of_terms, of_scores, floor] = check;
    int dim = layer.dim;
    // A replayed graph keeps its seed, so the position chooses too.
    i64 first = draw(seed, 64 * (i64)layer.place(0).position + sample) % (queries.len / 8) * 8, index = first / dim, token = index / layer.query_heads;
    const Place place = layer.place(token);
    int head = index % layer.query_heads / layer.group(), seen = place.position + 1;
    Buffer keys = layer.cached(place, head, ELEMENT), values = layer.cached(place, layer.key_heads + head, ELEMENT);
    if (threadIdx.x < dim) query[threadIdx.x] = get(queries, index * dim + threadIdx.x) * scale;
    __syncthreads();

    // The weighted values, their magnitudes, and the total weight.
    float max = -3e38f, sums[17] = {}, run[8];
    for (i64 key = threadIdx.x; key < seen; key += blockDim.x) {
        const i64 row = layer.slot(place, key) * dim;
        float score = 0, score_terms = 0;
        #pragma unroll 4
        for (int column = 0; column < dim; column += 8) {
            load(keys, ELEMENT, row + column, run);
            UNROLL for (int i = 0; i < 8; i++) score += query[column + i] * run[i];
            if (ELEMENT == F32) UNROLL for (int i = 0; i < 8; i++) score_terms += fabsf(query[column + i] * run[i]);
        }
        load(values, ELEMENT, row + first % dim, run);
        float rescale = expf(fminf(max - score, 0));
        max = fmaxf(max, score);
        float weight = expf(score - max), error = of_terms + of_scores * score_terms;
        UNROLL for (int i = 0; i < 17; i++) sums[i] *= rescale;
        // A weight that underflows in f16 is lost.
        UNROLL for (int i = 0; i < 8; i++) sums[i] += weight * run[i], sums[8 + i] += (error * weight + floor) * fabsf(run[i]);
        sums[16] += weight;
    }
    float warp_highest = warp_max(max);
    if (threadIdx.x % 32 == 0) maxima[threadIdx.x / 32] = warp_highest;
    __syncthreads();
    float rescale = expf(max - warp_max(maxima[threadIdx.x % 32]));
    UNROLL for (int i = 0; i < 17; i++) sums[i] = warp_sum(sums[i] * rescale);
    if (threadIdx.x % 32 == 0) UNROLL for (int i = 0; i < 17; i++) scratch[threadIdx.x / 32][i] = sums[i];
    __syncthreads();
    if (threadIdx.x >= 8) return true;
    float sum = 0, tolerance = 0, total = 0;
    for (int warp = 0; warp < 32; warp++) sum += scratch[warp][threadIdx.x], tolerance += scratch[warp][8 + threadIdx.x], total += scratch[warp][16];
    tolerance = tolerance / total + floor * (1 + seen * fabsf(sum / total));
    return fabsf(get(context, first + threadIdx.x) - sum / total) <= tolerance || !(tolerance < 1e37f);
}

// One launch checks all the layers of a pass.
KERNEL void __launch_bounds__(1024) check_causal(Buffer table, Buffer flag, i64 samples) {
    __shared__ float query[128], maxima[32], scratch[32][17];
    const Check& check = ((const Check*)table.data)[blockIdx.x / (u32)samples];
    const u32 sample = blockIdx.x % (u32)samples;
    const Element element = check.queries.element;
    bool holds = element == BF16 ? is_right<BF16>(check, sample, query, maxima, scratch)
                 : element == F16 ? is_right<F16>(check, sample, query, maxima, scratch)
                                  : is_right<F32>(check, sample, query, maxima, scratch);
    if (!holds) atomicMin((u32*)flag.data, (u32)check.label);
}
