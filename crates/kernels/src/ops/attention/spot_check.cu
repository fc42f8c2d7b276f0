// The twin of the CPU code in spot_check.rs. A block takes one row of one result.
// variant: ELEMENT=BF16
// variant: ELEMENT=F32
#include "common.cuh"

constexpr int THREADS = 256;
// The error of a dot product, as a share of its terms' magnitudes. TF32 cuts both operands to ten bits.
constexpr float DOT_ERROR = ELEMENT == F32 ? 2e-3f : 4e-6f;

// The dot product of two rows, and the sum of its terms' magnitudes.
INLINE float2 dot(const Buffer& a, i64 a_start, const Buffer& b, i64 b_start, int len) {
    float2 sums = {0, 0};
    #pragma unroll 4
    for (int i = 0; i < len; i += 8) {
        float left[8], right[8];
        load(a, ELEMENT, a_start + i, left);
        load(b, ELEMENT, b_start + i, right);
        UNROLL for (int j = 0; j < 8; j++) sums.x += left[j] * right[j], sums.y += fabsf(left[j] * right[j]);
    }
    return sums;
}

KERNEL void spot_check_attention(Buffer qkv, Buffer output, Buffer log_sums, Buffer gradient, Buffer result, Buffer flag, i64 label,
                                 u64 seed, i64 tokens, i64 heads, i64 head_dim, float scale, float of_terms, float floor, float limit,
                                 Buffer padding, i64 causal) {
    __shared__ float weights[THREADS], slacks[THREADS];
    bool backward = gradient.data;
    int part = backward ? blockIdx.x % 3 : 0;
    i64 position = blockIdx.x < 3 ? log_sums.len - 1 : draw(seed, blockIdx.x) % log_sums.len;
    i64 head = position / tokens, own = position % tokens, sequence = head / heads, within = head % heads;
    // A row of padding may be all zeros, which a faulty kernel gets right too.
    if (padding.data) for (i64 tried = 0; tried < tokens && get(padding, sequence * tokens + own) == 0; tried++) own = (own + 1) % tokens;
    auto start = [=](int parts, int part, i64 token) { return (((sequence * tokens + token) * parts + part) * heads + within) * head_dim; };

    float sum = 0, tolerance = floor;
    for (i64 first = 0; first < tokens; first += THREADS) {
        i64 other = min(first + threadIdx.x, tokens - 1), query = part == 0 ? own : other, key = part == 0 ? other : own;
        float2 score = dot(qkv, start(3, 0, query), qkv, start(3, 1, key), head_dim);
        bool hidden = (causal && key > query) || (padding.data && get(padding, sequence * tokens + key) == 0);
        float weight = hidden ? 0 : expf(scale * score.x - get(log_sums, head * tokens + query)), noise = 0;
        if (backward && part != 2) {
            float2 grad = dot(gradient, start(1, 0, query), qkv, start(3, 2, key), head_dim);
            float2 mean = dot(gradient, start(1, 0, query), output, start(1, 0, query), head_dim);
            noise = DOT_ERROR * scale * weight * (grad.y + mean.y);
            weight *= scale * (grad.x - mean.x);
            // The kernel rounds a score's gradient before it scales it, so that may overflow where the result does not.
            if (!(fabsf(weight) < scale * limit)) noise = INFINITY;
        }
        __syncthreads();
        weights[threadIdx.x] = weight;
        slacks[threadIdx.x] = (of_terms + DOT_ERROR * scale * score.y) * fabsf(weight) + noise + floor;
        __syncthreads();
        if (threadIdx.x >= head_dim) continue;
        #pragma unroll 32
        for (int i = 0; i < min((i64)THREADS, tokens - first); i++) {
            i64 row = part == 2 ? start(1, 0, first + i) : start(3, backward ? 1 - part : 2, first + i);
            float term[1];
            load(part == 2 ? gradient : qkv, ELEMENT, row + threadIdx.x, term);
            sum += weights[i] * term[0];
            tolerance += slacks[i] * fabsf(term[0]);
        }
    }
    if (threadIdx.x >= head_dim) return;
    float got = backward ? get(result, start(3, part, own) + threadIdx.x) : get(output, start(1, 0, own) + threadIdx.x);
    if (fabsf(sum) + tolerance < limit && !(fabsf(got - sum) <= tolerance)) atomicMin((u32*)flag.data, (u32)label);
}
