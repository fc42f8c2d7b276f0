#pragma once
#include "common.cuh"

// The twin of `Operands` in mod.rs. `third` is the bias, or in the backward pass the input that went through ReLU.
struct Operands {
    Buffer x, weight, third, y;
    i64 images, height, width, n, k;
};
TWIN(Operands, 136, AT(x, 0) && AT(weight, 24) && AT(third, 48) && AT(y, 72) && AT(images, 96));

constexpr int TAPS = 9;
