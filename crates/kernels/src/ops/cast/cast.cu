// variant: LANES=4
// variant: LANES=1
#include "common.cuh"

KERNEL void cast(Buffer source, Buffer target) {
    i64 index = thread_index() * LANES;
    if (index >= source.len) return;
    float values[LANES];
    load(source, source.element, index, values);
    store(target, target.element, index, values);
}
