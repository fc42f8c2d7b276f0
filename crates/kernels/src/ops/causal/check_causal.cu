// variant: ELEMENT=BF16
#include "forward_batch.cuh"

// A block recomputes eight columns of one head of one token with scalar code, and a thread takes a key at a time.
KERNEL void __launch_bounds__(1024) check_causal(Layer layer, Buffer queries, Buffer context, Buffer flag, i64 label, u64 seed,
                                                float scale, float of_terms, float floor) {
    __shared__ float query[128], maxima[32], scratch[32][17];
    int dim = layer.dim;
    i64 first = draw(seed, blockIdx.x) % (queries.len / 8) * 8, index = first / dim, token = index / layer.query_heads;
    int head = index % layer.query_heads / layer.group(), seen = layer.position(token) + 1;
    Buffer keys = layer.cached(token, head, ELEMENT), values = layer.cached(token, layer.key_heads + head, ELEMENT);
    if (threadIdx.x < dim) query[threadIdx.x] = get(queries, index * dim + threadIdx.x) * scale;
    __syncthreads();

    // The weighted values, their magnitudes, and the total weight.
    float max = -3e38f, sums[17] = {}, run[8];
    for (i64 key = threadIdx.x; key < seen; key += blockDim.x) {
        float score = 0;
        #pragma unroll 4
        for (int column = 0; column < dim; column += 8) {
            load(keys, ELEMENT, key * dim + column, run);
            UNROLL for (int i = 0; i < 8; i++) score += query[column + i] * run[i];
        }
        load(values, ELEMENT, key * dim + first % dim, run);
        float rescale = expf(fminf(max - score, 0));
        max = fmaxf(max, score);
        float weight = expf(score - max);
        UNROLL for (int i = 0; i < 17; i++) sums[i] *= rescale;
        // A weight that underflows in f16 is lost.
        UNROLL for (int i = 0; i < 8; i++) sums[i] += weight * run[i], sums[8 + i] += (of_terms * weight + floor) * fabsf(run[i]);
        sums[16] += weight;
    }
    float warp_highest = warp_max(max);
    if (threadIdx.x % 32 == 0) maxima[threadIdx.x / 32] = warp_highest;
    __syncthreads();
    float rescale = expf(max - warp_max(maxima[threadIdx.x % 32]));
    UNROLL for (int i = 0; i < 17; i++) sums[i] = warp_sum(sums[i] * rescale);
    if (threadIdx.x % 32 == 0) UNROLL for (int i = 0; i < 17; i++) scratch[threadIdx.x / 32][i] = sums[i];
    __syncthreads();
    if (threadIdx.x >= 8) return;
    float sum = 0, tolerance = 0, total = 0;
    for (int warp = 0; warp < 32; warp++) sum += scratch[warp][threadIdx.x], tolerance += scratch[warp][8 + threadIdx.x], total += scratch[warp][16];
    tolerance = tolerance / total + floor * (1 + seen * fabsf(sum / total));
    bool right = fabsf(get(context, first + threadIdx.x) - sum / total) <= tolerance;
    if (tolerance < 1e37f && !right) atomicMin((u32*)flag.data, (u32)label);
}
