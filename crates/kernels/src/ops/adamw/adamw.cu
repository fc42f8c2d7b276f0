// variant: LANES=4
// variant: LANES=1
#include "common.cuh"

struct Coefficients {
    float gradient_scale, first_share, second_share, step_size, second_correction, epsilon, kept, average_share;
};
TWIN(Coefficients, 32, AT(gradient_scale, 0) && AT(first_share, 4) && AT(second_share, 8) && AT(step_size, 12) &&
     AT(second_correction, 16) && AT(epsilon, 20) && AT(kept, 24) && AT(average_share, 28));

KERNEL void adamw(Buffer weights, Buffer gradients, Buffer first, Buffer second, Buffer average, Buffer copy, i64 decayed,
                  Coefficients c) {
    i64 index = thread_index() * LANES;
    if (index >= weights.len) return;
    float w[LANES], g[LANES], m[LANES], v[LANES], mean[LANES] = {};
    load(weights, F32, index, w);
    load(gradients, F32, index, g);
    load(first, F32, index, m);
    load(second, F32, index, v);
    if (average.data) load(average, F32, index, mean);
    UNROLL for (int i = 0; i < LANES; i++) {
        if (index + i < decayed) w[i] *= c.kept;
        g[i] *= c.gradient_scale;
        m[i] += (g[i] - m[i]) * c.first_share;
        v[i] += (g[i] * g[i] - v[i]) * c.second_share;
        w[i] -= c.step_size * m[i] / (sqrtf(v[i]) * c.second_correction + c.epsilon);
        mean[i] += (w[i] - mean[i]) * c.average_share;
    }
    store(weights, F32, index, w);
    store(first, F32, index, m);
    store(second, F32, index, v);
    if (average.data) store(average, F32, index, mean);
    if (copy.data) store(copy, copy.element, index, w);
}
