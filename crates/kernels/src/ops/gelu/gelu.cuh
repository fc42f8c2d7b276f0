// The twins of `normal_terms`, `logistic_terms` and their users in mod.rs.
#pragma once

INLINE float2 normal_terms(float x) {
    float t = __fdividef(1.0f, 1.0f + 0.23164189f * fabsf(x)), gauss = __expf(-0.5f * x * x);
    float tail = 0.5f * gauss * t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    return {x < 0 ? tail : 1.0f - tail, 0.3989422804f * gauss};
}

INLINE float2 logistic_terms(float x) {
    float small = __expf(-fabsf(x) * (1.595769122f + 0.071354816f * x * x)), large = __fdividef(1.0f, 1.0f + small);
    return {x < 0 ? small * large : large, small * large * large * (1.595769122f + 0.214064449f * x * x)};
}

INLINE float2 gelu_terms(float x) { return TANH ? logistic_terms(x) : normal_terms(x); }

INLINE float gelu_value(float x) { return x * gelu_terms(x).x; }

INLINE float gelu_slope(float x) {
    float2 terms = gelu_terms(x);
    return terms.x + x * terms.y;
}
