// A thread holds LANES columns of a few rows, so the column sums of the backward pass stay in its registers.
// variant: INPUT=BF16 OUTPUT=BF16 LANES=4 CENTRED=1
// variant: INPUT=F32 OUTPUT=F16 LANES=1 CENTRED=0
#include "common.cuh"

constexpr int FORWARD_ROWS = 4, BACKWARD_ROWS = 2;

INLINE void load_or(const Buffer& vector, i64 column, float absent, float (&values)[LANES]) {
    UNROLL for (int i = 0; i < LANES; i++) values[i] = absent;
    if (vector.data) load(vector, F32, column, values);
}

KERNEL void __launch_bounds__(1024) layer_norm(Buffer stream, Buffer branch, Buffer scale, Buffer weight, Buffer bias,
                                               Buffer sum, Buffer y, Buffer statistics, i64 rows, i64 width, float epsilon) {
    __shared__ float mean_scratch[32][FORWARD_ROWS], variance_scratch[32][FORWARD_ROWS];
    // Threads and rows past the end load valid elements again, which keeps the loads free of branches.
    bool active = threadIdx.x * LANES < width;
    i64 column = active ? threadIdx.x * LANES : 0, first_row = (i64)blockIdx.x * FORWARD_ROWS;
    float x[FORWARD_ROWS][LANES], gains[LANES], offsets[LANES];
    UNROLL for (int r = 0; r < FORWARD_ROWS; r++) load(stream, F32, min(first_row + r, rows - 1) * width + column, x[r]);
    if (branch.data) {
        float added[FORWARD_ROWS][LANES];
        UNROLL for (int r = 0; r < FORWARD_ROWS; r++) load(branch, INPUT, min(first_row + r, rows - 1) * width + column, added[r]);
        load_or(scale, column, 1, gains);
        UNROLL for (int r = 0; r < FORWARD_ROWS; r++) {
            UNROLL for (int i = 0; i < LANES; i++) x[r][i] += added[r][i] * gains[i];
            if (active && first_row + r < rows) store(sum, F32, (first_row + r) * width + column, x[r]);
        }
    }
    load_or(weight, column, 1, gains);
    load_or(bias, column, 0, offsets);

    float share = 1.0f / width, means[FORWARD_ROWS] = {}, squares[FORWARD_ROWS] = {};
    if (CENTRED) {
        if (active) UNROLL for (int r = 0; r < FORWARD_ROWS; r++) UNROLL for (int i = 0; i < LANES; i++) means[r] += x[r][i];
        block_sum(means, mean_scratch);
    }
    UNROLL for (int r = 0; r < FORWARD_ROWS; r++) {
        means[r] *= share;
        UNROLL for (int i = 0; i < LANES; i++) x[r][i] -= means[r];
        if (active) UNROLL for (int i = 0; i < LANES; i++) squares[r] += x[r][i] * x[r][i];
    }
    block_sum(squares, variance_scratch);

    UNROLL for (int r = 0; r < FORWARD_ROWS; r++) {
        if (!active || first_row + r >= rows) break;
        float inverse = rsqrtf(squares[r] * share + epsilon);
        UNROLL for (int i = 0; i < LANES; i++) x[r][i] = x[r][i] * inverse * gains[i] + offsets[i];
        store(y, OUTPUT, (first_row + r) * width + column, x[r]);
        if (threadIdx.x == 0) ((float2*)statistics.data)[first_row + r] = {means[r], inverse};
    }
}

// A block walks over its share of the rows, and leaves its sums for the weight, the bias and `dx` in `partials`.
KERNEL void __launch_bounds__(1024) layer_norm_backward(Buffer gradient, Buffer bypass, Buffer stream, Buffer statistics,
                                                        Buffer weight, Buffer dx, Buffer copy, Buffer partials, i64 rows, i64 width) {
    __shared__ float scratch[2][32][2 * BACKWARD_ROWS];
    bool active = threadIdx.x * LANES < width;
    int column = active ? threadIdx.x * LANES : 0, turn = 0;
    float share = 1.0f / width, gains[LANES], weight_sums[LANES] = {}, bias_sums[LANES] = {}, dx_sums[LANES] = {};
    load(weight, F32, column, gains);

    for (i64 first_row = (i64)blockIdx.x * BACKWARD_ROWS; first_row < rows; first_row += gridDim.x * BACKWARD_ROWS, turn ^= 1) {
        float x[BACKWARD_ROWS][LANES], dy[BACKWARD_ROWS][LANES], passed[BACKWARD_ROWS][LANES], totals[2 * BACKWARD_ROWS] = {};
        float2 moments[BACKWARD_ROWS];
        UNROLL for (int r = 0; r < BACKWARD_ROWS; r++) {
            i64 row = min(first_row + r, rows - 1);
            load(stream, F32, row * width + column, x[r]);
            load(gradient, INPUT, row * width + column, dy[r]);
            load_or(bypass, row * width + column, 0, passed[r]);
            moments[r] = ((const float2*)statistics.data)[row];
        }
        UNROLL for (int r = 0; r < BACKWARD_ROWS; r++) {
            if (!active || first_row + r >= rows) break;
            UNROLL for (int i = 0; i < LANES; i++) {
                x[r][i] = (x[r][i] - moments[r].x) * moments[r].y;
                weight_sums[i] += dy[r][i] * x[r][i];
                bias_sums[i] += dy[r][i];
                dy[r][i] *= gains[i];
                if (CENTRED) totals[2 * r] += dy[r][i];
                totals[2 * r + 1] += dy[r][i] * x[r][i];
            }
        }
        block_sum(totals, scratch[turn]);
        UNROLL for (int r = 0; r < BACKWARD_ROWS; r++) {
            if (!active || first_row + r >= rows) break;
            UNROLL for (int i = 0; i < LANES; i++) {
                dy[r][i] = (dy[r][i] - (totals[2 * r] + x[r][i] * totals[2 * r + 1]) * share) * moments[r].y + passed[r][i];
                dx_sums[i] += dy[r][i];
            }
            store(dx, F32, (first_row + r) * width + column, dy[r]);
            if (copy.data) store(copy, OUTPUT, (first_row + r) * width + column, dy[r]);
        }
    }
    if (!active) return;
    store(partials, F32, (3ll * blockIdx.x + 0) * width + column, weight_sums);
    store(partials, F32, (3ll * blockIdx.x + 1) * width + column, bias_sums);
    store(partials, F32, (3ll * blockIdx.x + 2) * width + column, dx_sums);
}
