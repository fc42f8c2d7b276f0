#pragma once
#include "common.cuh"

// The twin of `Layer` in forward_batch.rs.
struct Layer {
    Buffer table;
    i64 places, tiles, caches, query_heads, key_heads, dim, tokens;

    INLINE u32 word(i64 index) const { return ((const u32*)table.data)[index]; }
    INLINE int position(i64 token) const { return word(places + 2 * token + 1); }
    INLINE int group() const { return (u32)query_heads / (u32)key_heads; }

    // The rows of one head in the cache of `token`'s sequence. The value heads follow the key heads.
    INLINE Buffer cached(i64 token, int head, i64 element) const {
        i64 entry = caches + 3 * word(places + 2 * token), len = word(entry + 2) * dim;
        char* start = (char*)(word(entry) | (u64)word(entry + 1) << 32);
        return {start + head * len * (element == F32 ? 4 : 2), len, (Element)element};
    }
};
TWIN(Layer, 80, AT(table, 0) && AT(places, 24) && AT(query_heads, 48) && AT(tokens, 72));
