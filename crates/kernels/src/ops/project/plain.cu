// Products in f32 arithmetic, for any GPU, type and width, and the spot check of all direct products.
#include "operands.cuh"

constexpr int TOKENS = 8;

INLINE void dots(const Operands& p, const Matrix& matrix, i64 row, float (&sums)[TOKENS]) {
    for (int column = threadIdx.x % 32 * 8; column < matrix.columns; column += 256) {
        float weights[8], inputs[8];
        load_run(matrix, matrix.format, row, column, weights);
        UNROLL for (int token = 0; token < TOKENS; token++) {
            if (token >= p.tokens) break;
            load_run(p.x, token, matrix.columns, column, inputs);
            UNROLL for (int i = 0; i < 8; i++) sums[token] += weights[i] * inputs[i];
        }
    }
    UNROLL for (int token = 0; token < TOKENS; token++) sums[token] = warp_sum(sums[token]);
}

// A warp takes a row of weights.
KERNEL void project_plainly(const Operands p) {
    i64 row = thread_index() / 32;
    if (row >= p.weights[0].rows) return;
    float products[TOKENS] = {}, ups[TOKENS] = {};
    dots(p, p.weights[0], row, products);
    if (p.gated) dots(p, p.weights[1], row, ups);
    UNROLL for (int token = 0; token < TOKENS; token++)
        if (token < p.tokens && threadIdx.x % 32 == token) p.finish(token, row, products[token], ups[token], p.added(token, row));
}

// A block takes one sampled output. The twin of `spot_check_projection`, which explains the tolerance.
KERNEL void __launch_bounds__(512) spot_check_projection(const Operands p, Buffer flag, i64 label, u64 seed, double of_terms,
                                                        double underflow, double of_result, double floor, double limit) {
    __shared__ double scratch[32][5];
    i64 rows = p.weights[0].rows, len = p.tokens * rows, index = blockIdx.x == 0 ? len - 1 : draw(seed, blockIdx.x) % len;
    i64 token = index / rows, row = index % rows, columns = p.weights[0].columns;
    // Each product and its tolerance, and the input's sum of squares.
    double sums[5] = {};
    for (int column = 8 * threadIdx.x; column < columns; column += 8 * blockDim.x) {
        float inputs[8], gains[8], weights[8];
        load_run(p.x, token, columns, column, inputs);
        if (p.gain.data) {
            load_run(p.gain, 0, columns, column, gains);
            UNROLL for (int i = 0; i < 8; i++) sums[4] += (double)inputs[i] * inputs[i], inputs[i] *= gains[i];
        }
        UNROLL for (int half = 0; half < 2; half++) {
            if (half > p.gated) break;
            load_run(p.weights[half], p.weights[half].format, row, column, weights);
            UNROLL for (int i = 0; i < 8; i++) {
                double term = (double)weights[i] * inputs[i];
                sums[2 * half] += term, sums[2 * half + 1] += of_terms * fabs(term) + underflow * fabsf(inputs[i]);
            }
        }
    }
    block_sum(sums, scratch, threadIdx.x == 0);
    if (threadIdx.x != 0) return;
    if (p.gain.data) UNROLL for (int i = 0; i < 4; i++) sums[i] *= rsqrt(sums[4] / columns + p.eps);
    double value = sums[0], tolerance = sums[1], added = p.residual.data ? get(p.residual, index) : 0;
    if (p.gated) {
        double gate = value / (1 + exp(-value));
        value = gate * sums[2], tolerance = 1.1 * tolerance * (fabs(sums[2]) + sums[3]) + fabs(gate) * sums[3];
    }
    double size = fabs(value) + fabs(added);
    bool right = fabs(get(p.y, token * p.pitch + row) - value - added) <= tolerance + of_result * size + floor;
    if (size + tolerance < limit && !right) atomicMin((u32*)flag.data, (u32)label);
}
