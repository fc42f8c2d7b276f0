#pragma once
#include "matrix.cuh"

// The twin of `Operands` in mod.rs.
struct Operands {
    Buffer x, gain, residual, y;
    Matrix weights[2];
    i64 tokens, pitch, gated;
    double eps;

    INLINE float added(int token, i64 row) const { return residual.data ? ((const float*)residual.data)[token * weights[0].rows + row] : 0; }

    // Stores one output from its product, the second product if there is a gate, and the residual.
    INLINE void finish(int token, i64 row, float product, float up, float added) const {
        set(y, token * pitch + row, (gated ? silu(product) * up : product) + added);
    }
};
TWIN(Operands, 256, AT(x, 0) && AT(gain, 24) && AT(residual, 48) && AT(y, 72) && AT(weights, 96) && AT(tokens, 224) &&
     AT(pitch, 232) && AT(gated, 240) && AT(eps, 248));
