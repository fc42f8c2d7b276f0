#include "common.cuh"

constexpr int STRIPES = 128, KEPT = 4, RECORD = 2 * KEPT + 1;
constexpr float LOWEST = -3.402823466e38f;

// A block takes so many stripes, which are one sector of memory wide. The twin of the constant in mod.rs.
constexpr int NEIGHBOURS = 8;

// Hands each warp the 32 values of one stripe.
template <typename T> INLINE void regroup(T& value) {
    __shared__ T values[NEIGHBOURS][33];
    __syncthreads();
    values[threadIdx.x % NEIGHBOURS][threadIdx.x / NEIGHBOURS] = value;
    __syncthreads();
    value = values[threadIdx.x / 32][threadIdx.x % 32];
}

// A thread keeps the best of a part of a stripe. Then a warp takes a stripe, and its lanes give them up in order.
KERNEL void shortlist(Buffer logits, Buffer records, i64 width) {
    wait_for_earlier_kernels();
    const i64 first_stripe = (i64)blockIdx.x * NEIGHBOURS, stripe = thread_index() / 32;
    int lane = threadIdx.x % 32, tokens[KEPT] = {};
    const float* row = (const float*)logits.data + first_stripe / STRIPES * width;
    float best[KEPT], max = LOWEST, sum = 0;
    UNROLL for (int place = 0; place < KEPT; place++) best[place] = -INFINITY;
    const int start = first_stripe % STRIPES + threadIdx.x % NEIGHBOURS + threadIdx.x / NEIGHBOURS * STRIPES;
    for (int first = start; first < width; first += 8 * 32 * STRIPES) {
        float values[8], earlier = max;
        UNROLL for (int i = 0; i < 8; i++) values[i] = first + i * 32 * STRIPES < width ? row[first + i * 32 * STRIPES] : -INFINITY;
        UNROLL for (int i = 0; i < 8; i++) max = fmaxf(max, values[i]);
        sum *= expf(earlier - max);
        UNROLL for (int i = 0; i < 8; i++) {
            float value = values[i];
            int token = first + i * 32 * STRIPES;
            sum += fast_exp2((value - max) * LOG2_E);
            UNROLL for (int place = 0; place < KEPT; place++) {
                float old = best[place];
                int old_token = tokens[place];
                if (value > old) best[place] = value, tokens[place] = token, value = old, token = old_token;
            }
        }
    }
    regroup(max), regroup(sum);
    UNROLL for (int place = 0; place < KEPT; place++) regroup(best[place]), regroup(tokens[place]);
    float* record = (float*)records.data + stripe * RECORD;
    sum = warp_sum(sum * expf(max - warp_max(max)));
    if (lane == 0) record[2 * KEPT] = sum;
    for (int place = 0; place < KEPT; place++) {
        float highest = warp_max(best[0]);
        if (lane != __ffs(__ballot_sync(~0u, best[0] == highest)) - 1) continue;
        record[place] = highest, record[KEPT + place] = tokens[0];
        UNROLL for (int i = 1; i < KEPT; i++) best[i - 1] = best[i], tokens[i - 1] = tokens[i];
        best[KEPT - 1] = -INFINITY;
    }
}
