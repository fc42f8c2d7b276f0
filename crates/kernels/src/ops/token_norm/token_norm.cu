// A block takes as many whole groups of one sequence as fit a warp. A lane has a channel, and the warps share the tokens.
#include "common.cuh"

constexpr int WARPS = 16;
constexpr float LEAK = 0.2f;

struct Channel {
    const Buffer& x;
    i64 sequence, first, width;
    int tokens, group, lane, channel;
    bool active;
    float gain, offset, mean, inverse;

    INLINE Channel(const Buffer& x, const Buffer& weight, const Buffer& bias, int tokens, int group, float epsilon)
        : x(x), width(weight.len), tokens(tokens), group(group), lane(threadIdx.x % 32) {
        int span = 32 / group * group, tiles = (width + span - 1) / span;
        sequence = blockIdx.x / tiles, channel = blockIdx.x % tiles * span + lane;
        active = lane < span && channel < width, first = sequence * tokens * width + channel;
        gain = active ? get(weight, channel) : 0, offset = active ? get(bias, channel) : 0;
        mean = group_mean(sum([&](i64 at) { return get(x, at); }));
        inverse = rsqrtf(group_mean(sum([&](i64 at) { return (get(x, at) - mean) * (get(x, at) - mean); })) + epsilon);
    }

    INLINE float normalised(i64 at) const { return (get(x, at) - mean) * inverse; }

    template <typename Visit> INLINE void for_each(Visit visit) const {
        #pragma unroll 4
        for (int token = threadIdx.x / 32; active && token < tokens; token += WARPS) visit(first + token * width);
    }

    // The sum of `term` over this channel's tokens. Every thread of the block must call it.
    template <typename Term> INLINE float sum(Term term) const {
        __shared__ float partials[WARPS][32];
        float total = 0;
        for_each([&](i64 at) { total += term(at); });
        partials[threadIdx.x / 32][lane] = total, total = 0;
        __syncthreads();
        UNROLL for (int warp = 0; warp < WARPS; warp++) total += partials[warp][lane];
        __syncthreads();
        return total;
    }

    // The mean over this channel's group, from each channel's sum. Every lane must call it.
    INLINE float group_mean(float sum) const {
        float total = 0;
        for (int i = 0; i < group; i++) total += __shfl_sync(~0u, sum, (lane / group * group + i) % 32);
        return total / (group * tokens);
    }
};

KERNEL void __launch_bounds__(32 * WARPS)
    token_norm(Buffer x, Buffer weight, Buffer bias, Buffer skip, Buffer y, i64 tokens, i64 group, float epsilon) {
    Channel own(x, weight, bias, tokens, group, epsilon);
    own.for_each([&](i64 at) {
        float value = own.normalised(at) * own.gain + own.offset;
        set(y, at, (value > 0 ? value : LEAK * value) + (skip.data ? get(skip, at) : 0));
    });
}

// Leaves a sequence's sums for the gain, the offset and `dx` in its row of `partials`.
KERNEL void __launch_bounds__(32 * WARPS)
    token_norm_backward(Buffer x, Buffer weight, Buffer bias, Buffer gradient, Buffer dx, Buffer partials, i64 tokens, i64 group, float epsilon) {
    Channel own(x, weight, bias, tokens, group, epsilon);
    auto dy = [&](i64 at) { return get(gradient, at) * (own.normalised(at) * own.gain + own.offset > 0 ? 1 : LEAK); };
    float sums[3] = {own.sum([&](i64 at) { return dy(at) * own.normalised(at); }), own.sum(dy)};
    float tilt = own.group_mean(sums[0] * own.gain), offset = own.group_mean(sums[1] * own.gain);
    sums[2] = own.sum([&](i64 at) {
        float grad = (dy(at) * own.gain - offset - own.normalised(at) * tilt) * own.inverse;
        set(dx, at, grad);
        return grad;
    });
    if (!own.active || threadIdx.x >= 32) return;
    UNROLL for (int i = 0; i < 3; i++) ((float*)partials.data)[(3 * own.sequence + i) * own.width + own.channel] = sums[i];
}
