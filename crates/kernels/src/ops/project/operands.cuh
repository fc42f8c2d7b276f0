#pragma once
#include "matrix.cuh"

// The twin of `Operands` in mod.rs.
struct Operands {
    Buffer x, gain, residual, y, products;
    Matrix weights[2];
    i64 tokens, pitch, gated;
    double eps;

    INLINE float added(int token, i64 row) const { return residual.data ? ((const float*)residual.data)[token * weights[0].rows + row] : 0; }

    // Stores one output from its product, the second product if there is a gate, and the residual.
    INLINE void finish(int token, i64 row, float product, float up, float added) const {
        if (products.data) {
            float* kept = (float*)products.data + token * weights[0].rows + row;
            kept[0] = product;
            if (gated) kept[tokens * weights[0].rows] = up;
        }
        set(y, token * pitch + row, (gated ? silu(product) * up : product) + added);
    }
};
TWIN(Operands, 296, AT(x, 0) && AT(gain, 24) && AT(residual, 48) && AT(y, 72) && AT(products, 96) && AT(weights, 120) &&
     AT(tokens, 264) && AT(pitch, 272) && AT(gated, 280) && AT(eps, 288));
