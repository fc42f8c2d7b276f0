#pragma once
#include "common.cuh"

// The twin of `GPU_PAGE_TOKENS` in forward_batch.rs.
constexpr u32 PAGE = 64;

// A token's cache, where the table lists its sequence's pages, its position, and that sequence's length.
struct Place {
    u32 cache, pages, position, end;
};

// The twin of `Layer` in forward_batch.rs.
struct Layer {
    Buffer table;
    i64 places, tiles, caches, query_heads, key_heads, dim, tokens;

    INLINE u32 word(i64 index) const { return ((const u32*)table.data)[index]; }
    INLINE Place place(i64 token) const { return ((const Place*)((const u32*)table.data + places))[token]; }
    INLINE int group() const { return (u32)query_heads / (u32)key_heads; }
    INLINE i64 slot(const Place& place, u32 position) const { return word(place.pages + position / PAGE) + position % PAGE; }

    // The slots of one head in a cache. The value heads follow the key heads.
    INLINE Buffer cached(const Place& place, int head, i64 element) const {
        i64 entry = caches + 3 * place.cache, len = word(entry + 2) * dim;
        char* start = (char*)(word(entry) | (u64)word(entry + 1) << 32);
        return {start + head * len * (element == F32 ? 4 : 2), len, (Element)element};
    }
};
TWIN(Layer, 80, AT(table, 0) && AT(places, 24) && AT(query_heads, 48) && AT(tokens, 72));
