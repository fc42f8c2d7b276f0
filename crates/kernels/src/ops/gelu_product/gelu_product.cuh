#pragma once
#include "common.cuh"

// The twin of `Operands` in mod.rs.
struct Operands {
    Buffer x, weight, third, hidden, activated, partials;
    i64 m, n, k;
};
