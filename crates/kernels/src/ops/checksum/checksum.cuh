// The twins of `SEGMENT`, `sign` and `Tolerance` in mod.rs, which explains them.
#pragma once
#include "common.cuh"

constexpr int SEGMENT = 1 << 14;

// One hash serves 32 neighbours.
INLINE u32 sign_bits(u32 index) {
    u32 bits = (index % SEGMENT / 32 + 1) * 0x9e3779b1u;
    bits = (bits ^ bits >> 15) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return (bits ^ bits >> 16) >> index % 32;
}

// The sign `offset` places after the index of `bits`, within the same 32.
INLINE float sign_at(u32 bits, int offset) { return __uint_as_float(0x3f800000 | bits >> offset << 31); }

INLINE float sign(u32 index) { return sign_at(sign_bits(index), 0); }

struct Tolerance {
    float of_terms, of_outputs, floor, limit;

    // Each of `expected` and `found` is a signed sum and a sum of squares.
    INLINE bool is_broken_by(float2 expected, float2 found) const {
        float allowed = of_terms * sqrtf(expected.y + found.y) + of_outputs * sqrtf(found.y) + floor;
        if (found.x != found.x) return sqrtf(expected.y) < limit;
        return fabsf(found.x - expected.x) > allowed;
    }
};
TWIN(Tolerance, 16, AT(of_terms, 0) && AT(of_outputs, 4) && AT(floor, 8) && AT(limit, 12));
