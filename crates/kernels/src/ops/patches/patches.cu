#include "common.cuh"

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

// A block takes a patch, and a thread takes a pixel.
KERNEL void patchify(Buffer pixels, Buffer patches, i64 side, i64 size, i64 patch, i64 channels_first, float3 mean, float3 std) {
    u32 edge = patch, grid = (u32)size / edge, area = edge * edge, within = blockIdx.x % (grid * grid);
    const unsigned char* image = (const unsigned char*)pixels.data + blockIdx.x / (grid * grid) * side * side * 3;
    for (u32 pixel = threadIdx.x; pixel < area; pixel += blockDim.x) {
        int y = within / grid * edge + pixel / edge, x = within % grid * edge + pixel % edge;
        float colour[3] = {};
        if (side == size) {
            UNROLL for (int channel = 0; channel < 3; channel++) colour[channel] = image[(y * side + x) * 3 + channel];
        } else {
            int rows[4], columns[4];
            float row_weights[4], column_weights[4];
            bicubic_taps(y, side, size, rows, row_weights);
            bicubic_taps(x, side, size, columns, column_weights);
            UNROLL for (int i = 0; i < 4; i++) UNROLL for (int j = 0; j < 4; j++) UNROLL for (int channel = 0; channel < 3; channel++)
                colour[channel] += row_weights[i] * column_weights[j] * image[(rows[i] * side + columns[j]) * 3 + channel];
        }
        i64 start = (i64)blockIdx.x * 3 * area + (channels_first ? pixel : 3 * pixel), step = channels_first ? area : 1;
        set(patches, start, (colour[0] / 255 - mean.x) / std.x);
        set(patches, start + step, (colour[1] / 255 - mean.y) / std.y);
        set(patches, start + 2 * step, (colour[2] / 255 - mean.z) / std.z);
    }
}

// A warp takes a row.
KERNEL void patch_loss(Buffer prediction, Buffer target, Buffer weights, Buffer losses, Buffer grads, i64 width, i64 standardise,
                       i64 squared, float3 channel_scales, float scale) {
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
        float channel = i % 3 == 0 ? channel_scales.x : i % 3 == 1 ? channel_scales.y : channel_scales.z;
        float difference = (values[i] - (wanted[i] - mean) * inverse) * channel;
        total += squared ? difference * difference : fabsf(difference);
        float grad = squared ? 2 * difference : (difference > 0) - (difference < 0);
        if (grads.data) set(grads, row * width + i, scale * weight * channel * grad);
    }
    total = warp_sum(total);
    if (lane == 0) ((float*)losses.data)[row] = weight * total;
}
