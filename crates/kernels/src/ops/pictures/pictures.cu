#include "common.cuh"

// The twin of `Tiling` in resample.rs.
struct Tiling {
    i64 height, width, patch, channels_first;
};
TWIN(Tiling, 32, AT(height, 0) && AT(width, 8) && AT(patch, 16) && AT(channels_first, 24));

// Where a pixel's first channel is, and the distance to the next.
INLINE i64 locate(const Tiling& tiling, i64 image, int y, int x, int& step) {
    int patch = tiling.patch, down = (int)tiling.height / patch, across = (int)tiling.width / patch, pixel = y % patch * patch + x % patch;
    step = tiling.channels_first ? patch * patch : 1;
    return ((image * down + y / patch) * across + x / patch) * 3 * patch * patch + (tiling.channels_first ? pixel : 3 * pixel);
}

// A thread takes a pixel of the result. `table` has `count` pairs of a source line and its weight for each row,
// and then for each column.
KERNEL void resample(Buffer source, Buffer result, Buffer table, i64 count, Tiling from, Tiling to, float3 scale, float3 shift, i64 quantise) {
    i64 index = thread_index();
    if (3 * index >= result.len) return;
    i64 image = index / (to.height * to.width);
    int width = to.width, pixel = index - image * to.height * width, y = pixel / width, x = pixel % width, step;
    const float2 *rows = (const float2*)table.data + y * count, *columns = (const float2*)table.data + (to.height + x) * count;
    float sums[3] = {};
    for (int i = 0; i < count; i++) {
        for (int j = 0; j < count; j++) {
            float weight = rows[i].y * columns[j].y;
            if (weight == 0) continue;
            i64 start = locate(from, image, (int)rows[i].x, (int)columns[j].x, step);
            UNROLL for (int channel = 0; channel < 3; channel++) sums[channel] += weight * get(source, start + channel * step);
        }
    }
    float values[3] = {sums[0] * scale.x + shift.x, sums[1] * scale.y + shift.y, sums[2] * scale.z + shift.z};
    i64 start = locate(to, image, y, x, step);
    UNROLL for (int channel = 0; channel < 3; channel++) {
        // Compared, because `fminf` would hide a NaN.
        float value = values[channel], clamped = value < -1 ? -1 : value > 1 ? 1 : value;
        set(result, start + channel * step, quantise ? rintf((clamped + 1) * 127.5f) / 127.5f - 1 : value);
    }
}

// The twin of `Augmentation::numbers` in augment.rs.
struct Augmentation {
    float down, right, brightness, saturation, contrast, top, left, tall, wide;
};
static_assert(sizeof(Augmentation) == 9 * sizeof(float));

// A block takes a picture.
KERNEL void __launch_bounds__(1024) augment(Buffer source, Buffer result, Buffer changes, i64 rows, i64 columns, i64 backward) {
    __shared__ float scratch[32][1];
    Augmentation change = ((const Augmentation*)changes.data)[blockIdx.x];
    int height = rows, width = columns, pixels = height * width, down = change.down, right = change.right;
    const float3* input = (const float3*)source.data + (i64)blockIdx.x * pixels;
    float3* output = (float3*)result.data + (i64)blockIdx.x * pixels;
    auto inside = [&](int y, int x) { return y >= 0 && y < height && x >= 0 && x < width; };
    auto cut = [&](int y, int x) { return y >= change.top && y < change.top + change.tall && x >= change.left && x < change.left + change.wide; };
    // The pixel that the change of colour is given at a place.
    auto read = [&](int y, int x) -> float3 {
        float3 colour = {0, 0, 0};
        if (backward) return cut(y, x) ? colour : input[y * width + x];
        if (inside(y + down, x + right)) colour = input[(y + down) * width + x + right];
        return {colour.x + change.brightness, colour.y + change.brightness, colour.z + change.brightness};
    };

    float total[1] = {};
    for (int pixel = threadIdx.x; pixel < pixels; pixel += blockDim.x) {
        float3 colour = read(pixel / width, pixel % width);
        total[0] += colour.x + colour.y + colour.z;
    }
    block_sum(total, scratch);
    float level = (1 - change.contrast) * total[0] / (3.0f * pixels);
    for (int pixel = threadIdx.x; pixel < pixels; pixel += blockDim.x) {
        int y = pixel / width - (backward ? down : 0), x = pixel % width - (backward ? right : 0);
        float3 colour = {0, 0, 0};
        if (backward ? inside(y, x) : !cut(y, x)) {
            colour = read(y, x);
            float grey = (colour.x + colour.y + colour.z) / 3;
            auto recolour = [&](float value) { return change.contrast * (grey + change.saturation * (value - grey)) + level; };
            colour = {recolour(colour.x), recolour(colour.y), recolour(colour.z)};
        }
        output[pixel] = colour;
    }
}
