// `TEAM` neighbouring threads take a row, and each of them `LANES` columns at a time.
// variant: FIRST=BF16 SECOND=BF16 GRADIENT=BF16 LANES=8 TEAM=8
// variant: FIRST=F32 SECOND=F16 GRADIENT=F32 LANES=1 TEAM=32
#include "common.cuh"

constexpr float EPSILON = 1e-10f;

// One thread's columns of both features, after ReLU, and their weights.
struct Columns {
    float a[LANES], b[LANES], weights[LANES];

    INLINE Columns(const Buffer& first, const Buffer& second, const Buffer& all_weights, i64 start, int column) {
        load(first, FIRST, start + column, a);
        load(second, SECOND, start + column, b);
        load(all_weights, F32, column, weights);
        UNROLL for (int i = 0; i < LANES; i++) a[i] = relu(a[i]), b[i] = relu(b[i]);
    }

    // Not fused, so that equal features are at a distance of exactly zero.
    INLINE float difference(int i, float2 inverses) const { return __fmul_rn(a[i], inverses.x) - __fmul_rn(b[i], inverses.y); }
};

KERNEL void feature_distance(Buffer first, Buffer second, Buffer weights, Buffer terms, Buffer grads, i64 each, i64 images, float scale) {
    // Teams past the end take the last row again, because the whole warp must shuffle.
    const bool active = thread_index() / TEAM < terms.len;
    const i64 row = min(thread_index() / TEAM, terms.len - 1), start = row * weights.len;
    const int own_column = threadIdx.x % TEAM * LANES, width = weights.len;
    auto for_own_columns = [&](auto visit) {
        for (int column = own_column; column < width; column += TEAM * LANES) visit(Columns(first, second, weights, start, column), column);
    };

    float squares = 0, other_squares = 0;
    for_own_columns([&](const Columns& own, int) {
        UNROLL for (int i = 0; i < LANES; i++) squares += own.a[i] * own.a[i], other_squares += own.b[i] * own.b[i];
    });
    const float norm = sqrtf(team_sum<TEAM>(squares)), share = 1.0f / each;
    const float2 inverses = {1 / (norm + EPSILON), 1 / (sqrtf(team_sum<TEAM>(other_squares)) + EPSILON)};
    auto pull = [&](const Columns& own, int i) { return share * own.weights[i] * own.difference(i, inverses); };

    float total = 0, along = 0;
    for_own_columns([&](const Columns& own, int) {
        UNROLL for (int i = 0; i < LANES; i++) total += pull(own, i) * own.difference(i, inverses), along += pull(own, i) * own.a[i];
    });
    total = team_sum<TEAM>(total);
    along = team_sum<TEAM>(along) * inverses.x / norm;
    if (!active) return;
    if (own_column == 0) ((float*)terms.data)[row % each * images + row / each] = total;
    if (!grads.data) return;

    for_own_columns([&](const Columns& own, int column) {
        float values[LANES];
        UNROLL for (int i = 0; i < LANES; i++) values[i] = own.a[i] > 0 ? 2 * scale * inverses.x * (pull(own, i) - own.a[i] * along) : 0;
        store(grads, GRADIENT, start + column, values);
    });
}
