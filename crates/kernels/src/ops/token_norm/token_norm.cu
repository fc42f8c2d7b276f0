// A block takes as many whole groups of one sequence as fit 32 channels. A thread has `LANES` of them, for a share of the tokens.
// variant: INPUT=BF16 OTHER=BF16 OUTPUT=BF16 LANES=8
// variant: INPUT=F32 OTHER=F16 OUTPUT=F32 LANES=1
#include "common.cuh"

// `THREADS` in mod.rs.
constexpr int THREADS = 256, WARPS = THREADS / 32, SPAN = 32, TEAM = SPAN / LANES;
constexpr float LEAK = 0.2f;

typedef float Lanes[LANES];

struct Channels {
    const Buffer& x;
    i64 sequence, first, width;
    int tokens, group, place, channel;
    bool active;
    Lanes gain = {}, offset = {}, mean, inverse;

    INLINE Channels(const Buffer& x, const Buffer& weight, const Buffer& bias, int tokens, int group, float epsilon)
        : x(x), width(weight.len), tokens(tokens), group(group), place(threadIdx.x % TEAM * LANES) {
        const u32 span = SPAN / group * group, tiles = ((u32)width + span - 1) / span;
        sequence = blockIdx.x / tiles;
        channel = blockIdx.x % tiles * span + place;
        active = place < span && channel < width;
        first = sequence * tokens * width + channel;
        if (active) load(weight, F32, channel, gain), load(bias, F32, channel, offset);

        Lanes sums = {}, squares = {};
        for_each([&](i64, const Lanes& values) { UNROLL for (int i = 0; i < LANES; i++) sums[i] += values[i]; });
        total(sums), group_means(mean, sums);
        for_each([&](i64, const Lanes& values) { UNROLL for (int i = 0; i < LANES; i++) squares[i] += (values[i] - mean[i]) * (values[i] - mean[i]); });
        total(squares), group_means(inverse, squares);
        UNROLL for (int i = 0; i < LANES; i++) inverse[i] = rsqrtf(inverse[i] + epsilon);
    }

    INLINE float normalised(const Lanes& values, int i) const { return (values[i] - mean[i]) * inverse[i]; }
    INLINE float scaled(const Lanes& values, int i) const { return normalised(values, i) * gain[i] + offset[i]; }

    // Calls `visit(index, values)` for this thread's share of `x`.
    template <typename Visit> INLINE void for_each(Visit visit) const {
        if (!active) return;
        #pragma unroll 4
        for (int token = threadIdx.x / TEAM; token < tokens; token += THREADS / TEAM) {
            Lanes values;
            load(x, INPUT, first + token * width, values);
            visit(first + token * width, values);
        }
    }

    // Turns a thread's sums into those over all tokens. The whole block must call it.
    INLINE void total(Lanes& sums) const {
        __shared__ float partials[WARPS][SPAN];
        UNROLL for (int i = 0; i < LANES; i++) {
            UNROLL for (int distance = TEAM; distance < 32; distance *= 2) sums[i] += __shfl_xor_sync(~0u, sums[i], distance);
            if (threadIdx.x % 32 < TEAM) partials[threadIdx.x / 32][place + i] = sums[i];
        }
        __syncthreads();
        UNROLL for (int i = 0; i < LANES; i++) {
            sums[i] = 0;
            UNROLL for (int warp = 0; warp < WARPS; warp++) sums[i] += partials[warp][place + i];
        }
        __syncthreads();
    }

    // The mean over each channel's group, from the channels' `totals`. The whole block must call it.
    INLINE void group_means(Lanes& means, const Lanes& totals) const {
        __shared__ float all[SPAN];
        if (threadIdx.x < TEAM) UNROLL for (int i = 0; i < LANES; i++) all[place + i] = totals[i];
        __syncthreads();
        UNROLL for (int i = 0; i < LANES; i++) {
            float sum = 0;
            #pragma unroll 1
            for (int other = 0; other < group; other++) sum += all[((place + i) / group * group + other) % SPAN];
            means[i] = sum / (group * tokens);
        }
        __syncthreads();
    }
};

KERNEL void __launch_bounds__(THREADS) token_norm(Buffer x, Buffer weight, Buffer bias, Buffer skip, Buffer y, i64 tokens, i64 group, float epsilon) {
    const Channels own(x, weight, bias, tokens, group, epsilon);
    own.for_each([&](i64 at, const Lanes& values) {
        Lanes results = {};
        if (skip.data) load(skip, OTHER, at, results);
        UNROLL for (int i = 0; i < LANES; i++) {
            const float value = own.scaled(values, i);
            results[i] += value > 0 ? value : LEAK * value;
        }
        store(y, OUTPUT, at, results);
    });
}

// Leaves a sequence's sums for the gain, the offset and `dx` in its row of `partials`.
KERNEL void __launch_bounds__(THREADS, 2)
    token_norm_backward(Buffer x, Buffer weight, Buffer bias, Buffer gradient, Buffer dx, Buffer partials, i64 tokens, i64 group, float epsilon) {
    const Channels own(x, weight, bias, tokens, group, epsilon);
    auto load_through_relu = [&](i64 at, const Lanes& values, Lanes& dy) {
        load(gradient, OTHER, at, dy);
        UNROLL for (int i = 0; i < LANES; i++) dy[i] *= own.scaled(values, i) > 0 ? 1 : LEAK;
    };
    auto finish = [&](Lanes& sums, int part) {
        own.total(sums);
        if (own.active && threadIdx.x < TEAM) store(partials, F32, (3 * own.sequence + part) * own.width + own.channel, sums);
    };

    Lanes tilt = {}, offset = {}, dx_sums = {};
    own.for_each([&](i64 at, const Lanes& values) {
        Lanes dy;
        load_through_relu(at, values, dy);
        UNROLL for (int i = 0; i < LANES; i++) tilt[i] += dy[i] * own.normalised(values, i), offset[i] += dy[i];
    });
    finish(tilt, 0), finish(offset, 1);
    UNROLL for (int i = 0; i < LANES; i++) tilt[i] *= own.gain[i], offset[i] *= own.gain[i];
    own.group_means(tilt, tilt), own.group_means(offset, offset);

    own.for_each([&](i64 at, const Lanes& values) {
        Lanes grads;
        load_through_relu(at, values, grads);
        UNROLL for (int i = 0; i < LANES; i++) {
            grads[i] = (grads[i] * own.gain[i] - offset[i] - own.normalised(values, i) * tilt[i]) * own.inverse[i];
            dx_sums[i] += grads[i];
        }
        store(dx, OUTPUT, at, grads);
    });
    finish(dx_sums, 2);
}
