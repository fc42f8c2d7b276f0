#include "common.cuh"

KERNEL void add_noise(Buffer x, Buffer sigmas, Buffer seeds, Buffer y, i64 each) {
    i64 index = thread_index();
    if (index >= x.len) return;
    i64 sample = index / each;
    // The twin of `normal_from` in rng.rs.
    u64 bits = draw(((const u32*)seeds.data)[sample], index - sample * each);
    float radius = (u32)((bits >> 40) + 1) * 0x1p-24f, angle = (u32)(bits & 0xffffff) * 0x1p-24f;
    set(y, index, get(x, index) + ((const float*)sigmas.data)[sample] * sqrtf(-2.0f * logf(radius)) * cospif(2.0f * angle));
}
