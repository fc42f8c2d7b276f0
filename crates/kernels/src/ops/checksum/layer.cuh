#pragma once
#include "checksum.cuh"

// The twin of `Check` in layer.rs.
struct Check {
    Buffer x, gain, residual, y, products, sums[2], experts;
    i64 expert_pitch, fan_out, tokens, n, k, pitch, first, count, label;
    Element normed_as;
    Tolerance tolerance;
    float eps, weight_underflow, output_error, output_floor;
};
TWIN(Check, 304, AT(x, 0) && AT(gain, 24) && AT(residual, 48) && AT(y, 72) && AT(products, 96) && AT(sums, 120) &&
     AT(experts, 168) && AT(expert_pitch, 192) && AT(fan_out, 200) && AT(tokens, 208) && AT(n, 216) && AT(k, 224) &&
     AT(pitch, 232) && AT(first, 240) && AT(count, 248) && AT(label, 256) && AT(normed_as, 264) && AT(tolerance, 272) &&
     AT(eps, 288) && AT(weight_underflow, 292) && AT(output_error, 296) && AT(output_floor, 300));

// This block's entry of `table`, in shared memory. Each entry has `blocks_each` blocks.
INLINE const Check& own_check(const Buffer& table, u32 blocks_each) {
    __shared__ Check check;
    const u32* record = (const u32*)table.data + blockIdx.x / blocks_each * (sizeof(Check) / 4);
    if (threadIdx.x < sizeof(Check) / 4) ((u32*)&check)[threadIdx.x] = record[threadIdx.x];
    __syncthreads();
    return check;
}
