// variant: LANES=4
// variant: LANES=1
#include "common.cuh"

KERNEL void gather(Buffer source, Buffer tokens, Buffer rows, Buffer positions, Buffer position_rows, Buffer result, i64 width) {
    i64 index = thread_index() * LANES;
    if (index >= result.len) return;
    i64 row = index / width, column = index - row * width, from = ((const u32*)rows.data)[row] * width + column;
    float values[LANES] = {}, added[LANES] = {};
    if (from < source.len) load(source, source.element, from, values);
    else if (from - source.len < tokens.len) load(tokens, tokens.element, from - source.len, values);
    if (positions.len > 0) {
        from = ((const u32*)position_rows.data)[row] * width + column;
        if (from < positions.len) load(positions, positions.element, from, added);
    }
    UNROLL for (int i = 0; i < LANES; i++) values[i] += added[i];
    store(result, result.element, index, values);
}
