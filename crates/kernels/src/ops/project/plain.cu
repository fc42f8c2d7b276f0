// Products in f32 arithmetic, for any GPU, type and width.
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
