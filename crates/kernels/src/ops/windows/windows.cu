// A thread takes LANES channels of one cell. CELLS is the type of the matrix that the threads are laid over.
// variant: CELLS=BF16 OTHER=BF16 LANES=8
// variant: CELLS=F32 OTHER=F16 LANES=1
#include "common.cuh"

// The twin of `Window` in mod.rs.
struct Window {
    i64 height, width, tall, wide, wraps;
};
TWIN(Window, 40, AT(height, 0) && AT(tall, 16) && AT(wraps, 32));

// Calls `visit(tap, row)` for each tap of the window around `row`. A tap outside the grid has the row -1.
template <typename Visit> INLINE void for_each_tap(const Window& window, i64 row, Visit visit) {
    int height = window.height, width = window.width, tall = window.tall, wide = window.wide;
    int cell = row % (height * width), y = cell / width, x = cell % width, tap = 0;
    for (int i = y - tall / 2; i <= y + tall / 2; i++) {
        for (int j = x - wide / 2; j <= x + wide / 2; j++, tap++) {
            if (window.wraps) visit(tap, row - cell + (i + height) % height * width + (j + width) % width);
            else visit(tap, i >= 0 && i < height && j >= 0 && j < width ? row - cell + i * width + j : -1);
        }
    }
}

KERNEL void unfold(Buffer x, Buffer unfolded, Window window, i64 channels, i64 rectify) {
    i64 index = thread_index() * LANES;
    if (index >= x.len) return;
    i64 row = index / channels, column = index - row * channels, taps = window.tall * window.wide;
    for_each_tap(window, row, [&](int tap, i64 from) {
        float values[LANES] = {};
        if (from >= 0) load(x, CELLS, from * channels + column, values);
        if (rectify) UNROLL for (int i = 0; i < LANES; i++) values[i] = relu(values[i]);
        store(unfolded, OTHER, (row * taps + tap) * channels + column, values);
    });
}

KERNEL void fold(Buffer gradient, Buffer rectified, Buffer added, Buffer result, Window window, i64 channels) {
    i64 index = thread_index() * LANES;
    if (index >= result.len) return;
    i64 row = index / channels, column = index - row * channels, taps = window.tall * window.wide;
    float sums[LANES] = {}, values[LANES];
    for_each_tap(window, row, [&](int tap, i64 from) {
        if (from < 0) return;
        load(gradient, OTHER, (from * taps + taps - 1 - tap) * channels + column, values);
        UNROLL for (int i = 0; i < LANES; i++) sums[i] += values[i];
    });
    if (rectified.data) {
        load(rectified, rectified.element, index, values);
        UNROLL for (int i = 0; i < LANES; i++) sums[i] = values[i] > 0 ? sums[i] : 0;
    }
    if (added.data) {
        load(added, added.element, index, values);
        UNROLL for (int i = 0; i < LANES; i++) sums[i] += values[i];
    }
    store(result, CELLS, index, sums);
}

// The twin of `corners` and `choose` in pool.rs, for the pooled element `index`.
INLINE void choose(const Buffer& x, i64 index, i64 height, i64 width, i64 channels, i64 (&corners)[4], float (&best)[LANES], int (&chosen)[LANES]) {
    i64 down = height / 2, across = width / 2, cell = index / channels, line = cell / across;
    i64 first = (line / down * height + line % down * 2) * width + (cell - line * across) * 2;
    UNROLL for (int i = 0; i < LANES; i++) best[i] = -INFINITY, chosen[i] = 0;
    UNROLL for (int corner = 0; corner < 4; corner++) {
        float values[LANES];
        corners[corner] = (first + corner / 2 * width + corner % 2 - cell) * channels + index;
        load(x, OTHER, corners[corner], values);
        UNROLL for (int i = 0; i < LANES; i++) {
            if (values[i] > best[i] || values[i] != values[i]) best[i] = values[i], chosen[i] = corner;
        }
    }
}

KERNEL void max_pool(Buffer x, Buffer pooled, i64 height, i64 width, i64 channels) {
    i64 index = thread_index() * LANES, corners[4];
    if (index >= pooled.len) return;
    float best[LANES];
    int chosen[LANES];
    choose(x, index, height, width, channels, corners, best, chosen);
    store(pooled, CELLS, index, best);
}

KERNEL void max_pool_backward(Buffer gradient, Buffer x, Buffer total, i64 height, i64 width, i64 channels) {
    i64 index = thread_index() * LANES, corners[4];
    if (index >= gradient.len) return;
    float grads[LANES], values[LANES];
    int chosen[LANES];
    choose(x, index, height, width, channels, corners, values, chosen);
    load(gradient, CELLS, index, grads);
    UNROLL for (int corner = 0; corner < 4; corner++) {
        load(total, total.element, corners[corner], values);
        UNROLL for (int i = 0; i < LANES; i++) values[i] += chosen[i] == corner ? grads[i] : 0;
        store(total, total.element, corners[corner], values);
    }
}
