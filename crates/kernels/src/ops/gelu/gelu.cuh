// The twins of `normal_terms`, `logistic_terms` and their users in mod.rs.
#pragma once
#include "common.cuh"

INLINE float2 normal_terms(float x) {
    float t = fast_inverse(1.0f + 0.23164189f * fabsf(x)), gauss = fast_exp2(-0.5f * LOG2_E * x * x);
    float tail = gauss * t * (0.127414796f + t * (-0.142248368f + t * (0.7107068705f + t * (-0.7265760135f + t * 0.5307027145f))));
    return {x < 0 ? tail : 1.0f - tail, 0.3989422804f * gauss};
}

INLINE float2 logistic_terms(float x) {
    float small = fast_exp2(-fabsf(x) * (1.595769122f * LOG2_E + 0.071354816f * LOG2_E * x * x)), large = fast_inverse(1.0f + small);
    return {x < 0 ? small * large : large, small * large * large * (1.595769122f + 0.214064449f * x * x)};
}

INLINE float2 gelu_terms(float x) { return TANH ? logistic_terms(x) : normal_terms(x); }

INLINE float gelu_value(float x) { return x * gelu_terms(x).x; }

INLINE float gelu_derivative(float x) {
    float2 terms = gelu_terms(x);
    return terms.x + x * terms.y;
}
