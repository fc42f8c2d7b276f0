#pragma once
#include "matrix.cuh"

// The twin of `Operands` in mod.rs.
struct Operands {
    Buffer x, gain, residual, y;
    Matrix weights[2];
    i64 tokens, pitch, gated;
    double eps;

    // Stores one output from its product, and the second product if there is a gate.
    INLINE void finish(int token, i64 row, float product, float up) const {
        float value = gated ? silu(product) * up : product;
        if (residual.data) value += ((const float*)residual.data)[token * weights[0].rows + row];
        set(y, token * pitch + row, value);
    }
};
