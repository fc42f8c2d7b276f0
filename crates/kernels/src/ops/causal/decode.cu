// The attention of causal.cu for one token of each sequence, where up to eight query heads share a key head.
//
// All the time goes to reading the cache, so every warp loads 16 keys at a time straight into registers, and none waits for
// another until the end. The products are transposed: a row is a key or a column of the values, and a column is a query head.
// variant: ELEMENT=BF16 HEAD=128
// variant: ELEMENT=F16 HEAD=64
#include "forward_batch.cuh"
#include "splits.cuh"

constexpr int WARPS = PAGE / TILE, QUERIES = 8;
static_assert(HEAD % 64 == 0 && CHUNK == PAGE, "a split starts with a page, and each warp takes a tile of it");

typedef Words<4> Piece;

INLINE Piece load_piece(const u16* source) {
    Piece piece;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(piece.at[0]), "=r"(piece.at[1]), "=r"(piece.at[2]), "=r"(piece.at[3])
                 : "l"(source)
                 : "memory");
    return piece;
}

// `mma` gives a lane its row `lane / 4`, and of the terms or columns those from `2 * (lane % 4)`.
INLINE int own_row() { return threadIdx.x % 32 / 4; }
INLINE int own_quarter() { return threadIdx.x % 4; }

// A tile's keys. The order of a sum is free, so a lane takes eight neighbours of each 32 columns, here and in the queries.
struct Keys {
    Piece pieces[HEAD / 32][2];

    // Rows past the `last` repeat it, because the cache may hold anything there.
    INLINE void load(const u16* tile, int last) {
        UNROLL for (int half = 0; half < 2; half++) UNROLL for (int run = 0; run < HEAD / 32; run++)
            pieces[run][half] = load_piece(tile + min(own_row() + 8 * half, last) * HEAD + 32 * run + 8 * own_quarter());
    }

    INLINE void multiply(float (&scores)[4], const Piece (&queries)[HEAD / 32]) const {
        UNROLL for (int run = 0; run < HEAD / 32; run++) UNROLL for (int word = 0; word < 4; word += 2) {
            const auto& [upper, lower] = pieces[run];
            mma16(scores, {upper.at[word], lower.at[word]}, {upper.at[word + 1], lower.at[word + 1]}, queries[run].at[word], queries[run].at[word + 1]);
        }
    }
};

// A lane's weighted values: for each of its words of a value, both columns for its first query, interleaved with those for its second.
typedef float Context[HEAD / 64][4][4];

// A tile's values. A lane has the four keys that it multiplies, and eight neighbours of each 64 columns.
struct Values {
    Piece pieces[HEAD / 64][2][2];

    INLINE void load(const u16* tile, int last) {
        UNROLL for (int half = 0; half < 2; half++) UNROLL for (int pair = 0; pair < 2; pair++) UNROLL for (int run = 0; run < HEAD / 64; run++)
            pieces[run][half][pair] = load_piece(tile + min(8 * half + 2 * own_quarter() + pair, last) * HEAD + 64 * run + 8 * own_row());
    }

    INLINE void accumulate(Context& context, const u32 (&weights)[2]) const {
        UNROLL for (int run = 0; run < HEAD / 64; run++) UNROLL for (int word = 0; word < 4; word++) {
            u32 columns[2][2];
            UNROLL for (int half = 0; half < 2; half++) {
                const u32 first = pieces[run][half][0].at[word], second = pieces[run][half][1].at[word];
                columns[half][0] = __byte_perm(first, second, 0x5410);
                columns[half][1] = __byte_perm(first, second, 0x7632);
            }
            mma16(context[run][word], columns[0], columns[1], weights[0], weights[1]);
        }
    }
};

// A running softmax for each of a lane's two queries.
struct RunningSoftmax {
    Context context = {};
    float maxima[2] = {-INFINITY, -INFINITY}, totals[2] = {};

    // Turns a tile's scores into `weights`, laid out as the right operand of `mma`.
    INLINE void weigh(float (&scores)[4], u32 (&weights)[2], float to_log2) {
        UNROLL for (int query = 0; query < 2; query++) {
            float max = fmaxf(scores[query], scores[2 + query]);
            UNROLL for (int distance = 4; distance < 32; distance *= 2) max = fmaxf(max, __shfl_xor_sync(~0u, max, distance));
            max = fmaxf(maxima[query], max * to_log2);
            const float rescale = fast_exp2(maxima[query] - max);
            maxima[query] = max;
            UNROLL for (int half = 0; half < 2; half++) scores[2 * half + query] = fast_exp2(scores[2 * half + query] * to_log2 - max);
            totals[query] = totals[query] * rescale + scores[query] + scores[2 + query];
            UNROLL for (int run = 0; run < HEAD / 64; run++) UNROLL for (int word = 0; word < 4; word++) UNROLL for (int column = 0; column < 2; column++)
                context[run][word][2 * column + query] *= rescale;
        }
        UNROLL for (int half = 0; half < 2; half++) weights[half] = transposed(pack(ELEMENT, scores[2 * half], scores[2 * half + 1]));
    }

    INLINE void leave(float (&parts)[QUERIES][PART]) {
        UNROLL for (int query = 0; query < 2; query++) {
            float* part = parts[2 * own_quarter() + query];
            UNROLL for (int distance = 4; distance < 32; distance *= 2) totals[query] += __shfl_xor_sync(~0u, totals[query], distance);
            UNROLL for (int run = 0; run < HEAD / 64; run++) UNROLL for (int word = 0; word < 4; word++)
                *(float2*)&part[64 * run + 8 * own_row() + 2 * word] = {context[run][word][query], context[run][word][2 + query]};
            if (own_row() == 0) *(float2*)&part[HEAD] = {maxima[query], totals[query]};
        }
    }
};

KERNEL void __launch_bounds__(32 * WARPS, 3) attend_decoding(Layer layer, Buffer queries, Buffer context, Buffer parts, i64 splits, float scale) {
    __shared__ __align__(8) float warp_parts[WARPS][QUERIES][PART];
    let_next_kernel_start();
    const u32 head = blockIdx.x % (u32)layer.key_heads, task = blockIdx.x / (u32)layer.key_heads, split = task % (u32)splits;
    const int warp = threadIdx.x / 32, group = layer.group(), token = layer.word(layer.tiles + 3 * (task / (u32)splits));
    const i64 first_query = token * layer.query_heads + head * group;
    const Place place = layer.place(token);
    const int share = keys_per_split(place.end, splits), end = min((int)place.end, (int)(split + 1) * share);
    if ((int)split * share >= end) return;
    const u16* all_keys = (const u16*)layer.cached(place, head, ELEMENT).data;
    const u16* all_values = (const u16*)layer.cached(place, layer.key_heads + head, ELEMENT).data;

    // Slots are looked up a tile ahead of their loads, so that none waits for the table.
    int first = split * share + warp * TILE;
    auto offset_of = [&](int key) { return key < end ? layer.slot(place, key) * HEAD : 0; };
    const i64 offset = offset_of(first);
    i64 next_offset = offset_of(first + PAGE);
    // The weights have pushed the cache out of L2 since the last token.
    constexpr int LINE = 64;
    const int own_line = threadIdx.x % 32 * LINE;
    if (own_line < min(TILE, end - first) * HEAD) prefetch(all_keys + offset + own_line), prefetch(all_values + offset + own_line);
    wait_for_earlier_kernels();

    Keys keys;
    Values values;
    if (first < end) keys.load(all_keys + offset, end - 1 - first), values.load(all_values + offset, end - 1 - first);
    Piece own_queries[HEAD / 32];
    UNROLL for (int run = 0; run < HEAD / 32; run++)
        own_queries[run] = *(const Piece*)((const u16*)queries.data + (first_query + min(own_row(), group - 1)) * HEAD + 32 * run + 8 * own_quarter());

    RunningSoftmax softmax;
    for (; first < end; first += PAGE) {
        const int last_of_next = end - 1 - (first + (int)PAGE);
        const i64 coming = next_offset;
        next_offset = offset_of(first + 2 * PAGE);
        float scores[4] = {};
        keys.multiply(scores, own_queries);
        if (last_of_next >= 0) keys.load(all_keys + coming, last_of_next);
        UNROLL for (int i = 0; i < 4; i++) if (first + own_row() + i / 2 * 8 >= end) scores[i] = -INFINITY;
        u32 weights[2];
        softmax.weigh(scores, weights, scale * LOG2_E);
        values.accumulate(softmax.context, weights);
        if (last_of_next >= 0) values.load(all_values + coming, last_of_next);
    }
    softmax.leave(warp_parts[warp]);
    __syncthreads();

    for (int index = threadIdx.x; index < group * HEAD; index += blockDim.x) {
        const int query = index / HEAD, column = index % HEAD;
        float max = -INFINITY, sum = 0, total = 0;
        UNROLL for (int other = 0; other < WARPS; other++) max = fmaxf(max, warp_parts[other][query][HEAD]);
        UNROLL for (int other = 0; other < WARPS; other++) {
            const float* part = warp_parts[other][query];
            const float weight = fast_exp2(part[HEAD] - max);
            sum += weight * part[column];
            total += weight * part[HEAD + 1];
        }
        if (splits == 1) {
            set(context, (first_query + query) * HEAD + column, sum / total);
            continue;
        }
        float* part = (float*)parts.data + ((first_query + query) * splits + split) * PART;
        part[column] = sum;
        if (column == 0) *(float2*)&part[HEAD] = {max, total};
    }
}
