// variant: CHANNELS=3
// variant: CHANNELS=16
#include "common.cuh"

// The twin of `per_channel` in mod.rs.
struct PerChannel {
    float of[16];
};

// The twin of `bicubic_taps` in patchify.rs.
INLINE void bicubic_taps(int index, int from, int to, int (&positions)[4], float (&weights)[4]) {
    u32 twice = (2u * index + 1) * from + to;
    int floor = (int)(twice / (2u * to)) - 1;
    float fraction = (float)(twice % (2u * to)) / (2 * to);
    auto near = [](float x) { return (1 - x) * (1 + x - 1.25f * x * x); };
    auto far = [](float x) { return -0.75f * x * (1 - x) * (1 - x); };
    weights[0] = far(fraction), weights[1] = near(fraction), weights[2] = near(1 - fraction), weights[3] = far(1 - fraction);
    UNROLL for (int tap = 0; tap < 4; tap++) positions[tap] = min(max(floor + tap - 1, 0), from - 1);
}

// A block takes a patch, and a thread takes a pixel. Images of `height` by `width` are resized to `tall` by `wide`.
KERNEL void patchify(Buffer pixels, Buffer patches, i64 height, i64 width, i64 tall, i64 wide, i64 patch, i64 channels_first, float white,
                     PerChannel mean, PerChannel std) {
    u32 edge = patch, across = (u32)wide / edge, count = (u32)tall / edge * across, area = edge * edge, within = blockIdx.x % count;
    i64 image = blockIdx.x / count * height * width * CHANNELS;
    auto read = [&](int y, int x, int channel) -> float {
        i64 at = image + (y * width + x) * CHANNELS + channel;
        return pixels.element == U8 ? (float)((const unsigned char*)pixels.data)[at] : ((const float*)pixels.data)[at];
    };
    for (u32 pixel = threadIdx.x; pixel < area; pixel += blockDim.x) {
        int y = within / across * edge + pixel / edge, x = within % across * edge + pixel % edge;
        float colour[CHANNELS] = {};
        if (height == tall && width == wide) {
            UNROLL for (int channel = 0; channel < CHANNELS; channel++) colour[channel] = read(y, x, channel);
        } else {
            int rows[4], columns[4];
            float row_weights[4], column_weights[4];
            bicubic_taps(y, height, tall, rows, row_weights);
            bicubic_taps(x, width, wide, columns, column_weights);
            UNROLL for (int i = 0; i < 4; i++) UNROLL for (int j = 0; j < 4; j++) UNROLL for (int channel = 0; channel < CHANNELS; channel++)
                colour[channel] += row_weights[i] * column_weights[j] * read(rows[i], columns[j], channel);
        }
        i64 start = (i64)blockIdx.x * CHANNELS * area + (channels_first ? pixel : CHANNELS * pixel), step = channels_first ? area : 1;
        UNROLL for (int channel = 0; channel < CHANNELS; channel++)
            set(patches, start + channel * step, (colour[channel] / white - mean.of[channel]) / std.of[channel]);
    }
}

// A warp takes a row.
KERNEL void patch_loss(Buffer prediction, Buffer target, Buffer weights, Buffer losses, Buffer grads, i64 width, i64 standardise,
                       i64 squared, PerChannel channel_scales, float scale) {
    i64 row = thread_index() / 32;
    if (row >= losses.len) return;
    int lane = threadIdx.x % 32;
    const float *values = (const float*)prediction.data + row * width, *wanted = (const float*)target.data + row * width;
    float mean = 0, inverse = 1, total = 0;
    if (standardise) {
        float squares = 0;
        for (int i = lane; i < width; i += 32) mean += wanted[i];
        mean = warp_sum(mean) / width;
        for (int i = lane; i < width; i += 32) squares += (wanted[i] - mean) * (wanted[i] - mean);
        inverse = rsqrtf(warp_sum(squares) / (max(width, 2ll) - 1) + 1e-6f);
    }
    float weight = (weights.data ? ((const float*)weights.data)[row] : 1.0f) / width;
    for (int i = lane; i < width; i += 32) {
        float channel = channel_scales.of[i % CHANNELS];
        float difference = (values[i] - (wanted[i] - mean) * inverse) * channel;
        total += squared ? difference * difference : fabsf(difference);
        float grad = squared ? 2 * difference : (difference > 0) - (difference < 0);
        if (grads.data) set(grads, row * width + i, scale * weight * channel * grad);
    }
    total = warp_sum(total);
    if (lane == 0) ((float*)losses.data)[row] = weight * total;
}
