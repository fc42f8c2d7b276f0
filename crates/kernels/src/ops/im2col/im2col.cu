// A thread writes one value: of the matrix on the way there, and of the images on the way back.
#include "common.cuh"

// The twin of `Axis` in mod.rs.
struct Axis {
    i64 input, output, kernel, stride, padding, dilation;
};
TWIN(Axis, 48, AT(input, 0) && AT(output, 8) && AT(kernel, 16) && AT(stride, 24) && AT(padding, 32) && AT(dilation, 40));

// Takes the fastest-changing coordinate off `index`.
INLINE i64 peel(i64& index, i64 size) {
    i64 coordinate = index % size;
    index /= size;
    return coordinate;
}

KERNEL void im2col(Buffer images, Buffer matrix, i64 channels, Axis down, Axis across) {
    i64 index = thread_index(), rest = index;
    if (index >= matrix.len) return;
    i64 tap_x = peel(rest, across.kernel), tap_y = peel(rest, down.kernel), channel = peel(rest, channels);
    i64 window_x = peel(rest, across.output), window_y = peel(rest, down.output), image = rest;
    i64 y = window_y * down.stride + tap_y * down.dilation - down.padding;
    i64 x = window_x * across.stride + tap_x * across.dilation - across.padding;
    bool inside = y >= 0 && y < down.input && x >= 0 && x < across.input;
    set(matrix, index, inside ? get(images, ((image * channels + channel) * down.input + y) * across.input + x) : 0);
}

// The window whose `tap` lies on `position`, or -1.
INLINE i64 window_at(const Axis& axis, i64 position, i64 tap) {
    i64 start = position + axis.padding - tap * axis.dilation, window = start / axis.stride;
    return start >= 0 && window * axis.stride == start && window < axis.output ? window : -1;
}

KERNEL void col2im(Buffer images, Buffer matrix, i64 channels, Axis down, Axis across) {
    i64 index = thread_index(), rest = index;
    if (index >= images.len) return;
    i64 x = peel(rest, across.input), y = peel(rest, down.input), channel = peel(rest, channels), image = rest;
    float sum = 0;
    for (i64 tap_y = 0; tap_y < down.kernel; tap_y++) {
        i64 window_y = window_at(down, y, tap_y);
        if (window_y < 0) continue;
        for (i64 tap_x = 0; tap_x < across.kernel; tap_x++) {
            i64 window_x = window_at(across, x, tap_x), row = (image * down.output + window_y) * across.output + window_x;
            if (window_x >= 0) sum += get(matrix, ((row * channels + channel) * down.kernel + tap_y) * across.kernel + tap_x);
        }
    }
    set(images, index, sum);
}

// The twin of `Reduction` in slide.rs.
enum Reduction : i64 { UNFOLD, MAX, MEAN };
static_assert(sizeof(Reduction) == 8 && UNFOLD == 0 && MAX == 1 && MEAN == 2);

// A thread takes one channel of one window. Both buffers are f32.
KERNEL void slide(Buffer cells, Buffer result, i64 windows, i64 channels, Axis down, Axis across, Reduction reduction, i64 rectify) {
    i64 index = thread_index(), rest = index;
    if (index >= windows * channels) return;
    i64 channel = peel(rest, channels), window = rest;
    i64 window_x = peel(rest, across.output), window_y = peel(rest, down.output), image = rest;
    const float* input = (const float*)cells.data + image * down.input * across.input * channels + channel;
    float* unfolded = (float*)result.data + window * down.kernel * across.kernel * channels + channel;
    float largest = -INFINITY, sum = 0, count = 0;
    for (i64 tap_y = 0; tap_y < down.kernel; tap_y++) {
        i64 y = window_y * down.stride + tap_y * down.dilation - down.padding;
        for (i64 tap_x = 0; tap_x < across.kernel; tap_x++) {
            i64 x = window_x * across.stride + tap_x * across.dilation - across.padding;
            bool inside = y >= 0 && y < down.input && x >= 0 && x < across.input;
            float value = inside ? input[(y * across.input + x) * channels] : 0;
            if (rectify) value = relu(value);
            if (reduction == UNFOLD) unfolded[(tap_y * across.kernel + tap_x) * channels] = value;
            if (inside && (value > largest || value != value)) largest = value;
            sum += value;
            count += inside;
        }
    }
    if (reduction != UNFOLD) ((float*)result.data)[index] = reduction == MAX ? largest : sum / count;
}
