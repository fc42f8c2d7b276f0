#pragma once
#include "common.cuh"

// The twin of `Operands` in mod.rs.
struct Operands {
    Buffer x, weight, third, hidden, activated, partials;
    i64 m, n, k;
};
TWIN(Operands, 168, AT(x, 0) && AT(weight, 24) && AT(third, 48) && AT(hidden, 72) && AT(activated, 96) &&
     AT(partials, 120) && AT(m, 144));
