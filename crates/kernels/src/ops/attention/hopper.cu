// The kernels of attention.cu for short sequences on Hopper, with the same arguments. Past 128 tokens, one_pass.cu
// takes the backward pass.
//
// A block takes a head. Two of its matrices stay in shared memory, and its four warps take 64 rows of the others at a
// time, in registers. Two or more blocks share a multiprocessor, so that one multiplies while another does not.
// target: sm_90a
// variant: ELEMENT=BF16 HEAD=72 PADDED=272
// variant: ELEMENT=BF16 HEAD=64 PADDED=64
// variant: ELEMENT=BF16 HEAD=72 PADDED=128
// variant: ELEMENT=F16 HEAD=32 PADDED=240
#include "fragment.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

constexpr int THREADS = 128, STRIDE = THREADS / 32 * TILE, TURNS = (PADDED + STRIDE - 1) / STRIDE;
// Small heads leave registers and shared memory for more blocks.
constexpr int BLOCKS = PADDED <= STRIDE ? 4 : HEAD <= 32 ? 3 : 2;

// Copies rows to the registers that products read. With a plain move, ptxas 13.0 repeats the copy for a later product,
// after the next turn's load has overwritten its source.
INLINE void take(Rows& rows, const Rows& loaded, const Place& place) {
    u32 unknown_zero = place.tokens >> 31;
    UNROLL for (int i = 0; i < 2 * GROUPS; i++)
        asm volatile("xor.b32 %0, %1, %2;" : "=r"(rows[i / 2][i % 2]) : "r"(loaded[i / 2][i % 2]), "r"(unknown_zero) : "memory");
}

INLINE Place next(Place place, int turns = 1) { return place.first_row += turns * STRIDE, place; }

// In squares of 8 by 8, which the tensor cores read in either direction without bank conflicts.
struct Resident {
    u32 squares[PADDED / 8][GROUPS][32];

    INLINE void put(const Rows& rows, const Place& place) {
        UNROLL for (int half = 0; half < 2; half++) {
            u32(*own)[32] = squares[(u32)place.first_row / 8 + half];
            UNROLL for (int group = 0; group + 4 <= GROUPS; group += 4)
                store_matrices(own[group] + 4 * place.lane, rows[group][half], rows[group + 1][half], rows[group + 2][half], rows[group + 3][half]);
            UNROLL for (int group = GROUPS / 4 * 4; group < GROUPS; group++) own[group][place.lane] = rows[group][half];
        }
    }

    // Starts `scores = own rowsᵀ`, for `COUNT` tiles from row `first` on.
    template <int COUNT> INLINE void multiply_transposed(Scores* scores, const Rows& own, int first) const {
        // No instruction comes of this. It frees the registers, or ptxas may run the products one by one.
        UNROLL for (int i = 0; i < 8 * COUNT; i++) scores[0][0][i] = 0;
        u64 start = descriptor(shared_address(squares), 128, 128 * GROUPS, NO_SWIZZLE) + first * GROUPS;
        UNROLL for (int group = 0; group + 1 < GROUPS; group += 2)
            multiply<COUNT * TILE, false>(scores[0][0], own[group], own[group + 1], start + 8 * group, group > 0);
        // An instruction takes two groups, so an odd one shares it with zeros.
        if (GROUPS % 2) multiply<COUNT * TILE, false>(scores[0][0], {0, 0}, own[GROUPS - 1], start + 8 * (GROUPS - 2), true);
    }

    // Starts `sums += weights rows`. The first rows overwrite the sums.
    template <int COUNT> INLINE void accumulate(Sums& sums, const u32 (&weights)[COUNT][2][2], int first) const {
        u64 start = descriptor(shared_address(squares), 128 * GROUPS, 128, NO_SWIZZLE);
        UNROLL for (int t = 0; t < COUNT; t++)
            multiply<HEAD, true>(sums[0], weights[t][0], weights[t][1], start + (first + t * TILE) * GROUPS, first + t > 0);
    }
};

struct Shared {
    Resident first, second;
    float2 row_terms[PADDED];
};

extern __shared__ __align__(128) Shared shared[];

// Through registers, because asynchronous copies into squares would ask the cache for every 16 bytes on their own. Rows
// past the end repeat the last one, and get no weight.
INLINE void load_residents(const u16* first, u32 first_pitch, const u16* second, u32 second_pitch, const Place& place) {
    Rows rows[TURNS][2];
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        load_shuffled(rows[turn][0], first, first_pitch, next(place, turn));
        load_shuffled(rows[turn][1], second, second_pitch, next(place, turn));
    }
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        if ((turn + 1) * STRIDE > PADDED && next(place, turn).first_row >= PADDED) break;
        shared->first.put(rows[turn][0], next(place, turn)), shared->second.put(rows[turn][1], next(place, turn));
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    publish_stores();
    __syncthreads();
}

__host__ __device__ constexpr int tiles_from(int first) { return (PADDED - first < CHUNK ? PADDED - first : CHUNK) / TILE; }

// Goes through the resident rows. `score(first, count)` starts a chunk's scores. `use(first, count)` works on them and
// starts the products that consume them, which run together with the next chunk's scores.
template <int FIRST = 0, typename Score, typename Use> INLINE void for_each_chunk(Score score, Use use) {
    if constexpr (FIRST == 0) begin_products();
    if constexpr (FIRST < PADDED) score(FIRST, Constant<tiles_from(FIRST)>());
    end_products(), wait_for_products();
    if constexpr (FIRST < PADDED) {
        use(FIRST, Constant<tiles_from(FIRST)>());
        for_each_chunk<FIRST + CHUNK>(score, use);
    }
}

INLINE Place first_place(i64 tokens, i64 heads) { return Place(tokens, heads, blockIdx.x, threadIdx.x / 32 * TILE); }

KERNEL void __launch_bounds__(THREADS, BLOCKS) attention(Buffer qkv, Buffer output, Buffer log_sums, i64 tokens, i64 heads, float scale, Buffer /* padding */) {
    Place place = first_place(tokens, heads);
    Resident &keys = shared->first, &values = shared->second;
    u32 pitch = 3 * place.width;
    Rows coming;
    load_shuffled(coming, place.matrix(qkv, 3, 0), pitch, place);
    load_residents(place.matrix(qkv, 3, 1), pitch, place.matrix(qkv, 3, 2), pitch, place);

    #pragma unroll 1
    for (int turn = 0; turn < TURNS; turn++, place = next(place)) {
        Rows queries;
        take(queries, coming, place);
        load_shuffled(coming, place.matrix(qkv, 3, 0), pitch, next(place));
        Softmax softmax;
        Scores scores[CHUNK / TILE];
        for_each_chunk(
            [&](int first, auto count) { keys.multiply_transposed<count.value>(scores, queries, first); },
            [&](int first, auto count) {
                constexpr int COUNT = count.value;
                pin<COUNT * TILE>(scores[0][0]), pin<HEAD>(softmax.context[0]);
                if (first + CHUNK >= PADDED) mask_past_the_end(scores[COUNT - 1], PADDED - TILE, place);
                softmax.weigh((Scores(&)[COUNT])scores, scale * LOG2_E);
                u32 weights[COUNT][2][2];
                round(weights, scores), pin<HEAD>(softmax.context[0]);
                begin_products();
                values.accumulate(softmax.context, weights, first);
            });
        pin<HEAD>(softmax.context[0]);
        if (!place.active()) continue;
        Rows context;
        round_rows(context, softmax.context, softmax.finish(log_sums, place));
        store_shuffled(place.matrix(output, 1, 0), place.width, context, place);
    }
}

// `TWO_PASS_TOKENS` in launch.rs.
#if PADDED <= 128
// The chunk at which the backward kernels ask for their next turn's rows.
constexpr int LOAD_AT = PADDED > CHUNK ? CHUNK : 0;

KERNEL void __launch_bounds__(THREADS, BLOCKS) attention_query_gradient(
    Buffer qkv, Buffer output, Buffer log_sums, Buffer gradient, Buffer row_terms, Buffer result, Buffer partials, i64 tokens, i64 heads, float scale, Buffer /* padding */) {
    Place place = first_place(tokens, heads);
    Resident &keys = shared->first, &values = shared->second;
    u32 pitch = 3 * place.width;
    QueryRows own;
    own.load(load_shuffled, qkv, output, log_sums, gradient, place);
    load_residents(place.matrix(qkv, 3, 1), pitch, place.matrix(qkv, 3, 2), pitch, place);

    #pragma unroll 1
    for (int turn = 0; turn < TURNS; turn++, place = next(place)) {
        float2 terms[2];
        leave_terms(terms, own.grads, own.context, own.log_sums, row_terms, place);
        Rows queries, output_grads;
        take(queries, own.queries, place), take(output_grads, own.grads, place);
        Sums sums;
        Scores scores[CHUNK / TILE], grads[CHUNK / TILE];
        for_each_chunk(
            [&](int first, auto count) {
                keys.multiply_transposed<count.value>(scores, queries, first);
                values.multiply_transposed<count.value>(grads, output_grads, first);
            },
            [&](int first, auto count) {
                constexpr int COUNT = count.value;
                pin<COUNT * TILE>(scores[0][0]), pin<COUNT * TILE>(grads[0][0]);
                if (first == LOAD_AT) own.load(load_shuffled, qkv, output, log_sums, gradient, next(place));
                if (first + CHUNK >= PADDED) mask_past_the_end(scores[COUNT - 1], PADDED - TILE, place);
                UNROLL for (int t = 0; t < COUNT; t++) differentiate_rows(scores[t], grads[t], terms, scale * LOG2_E);
                u32 rounded[COUNT][2][2];
                round(rounded, grads);
                begin_products();
                keys.accumulate(sums, rounded, first);
            });
        pin<HEAD>(sums[0]);
        if (place.active()) store_shuffled_gradient(result, partials, 0, sums, scale, place);
    }
}

KERNEL void __launch_bounds__(THREADS, BLOCKS)
    attention_key_value_gradient(Buffer qkv, Buffer gradient, Buffer row_terms, Buffer result, Buffer partials, i64 tokens, i64 heads, float scale, Buffer /* padding */) {
    Place place = first_place(tokens, heads);
    Resident &queries = shared->first, &output_grads = shared->second;
    u32 pitch = 3 * place.width;
    for (int row = 2 * threadIdx.x; row < PADDED; row += 2 * THREADS)
        copy_async(shared->row_terms + row, (const float2*)row_terms.data + place.head * PADDED + row, true);
    Rows coming[2];
    auto load_own = [&](const Place& place) {
        load_shuffled(coming[0], place.matrix(qkv, 3, 1), pitch, place);
        load_shuffled(coming[1], place.matrix(qkv, 3, 2), pitch, place);
    };
    load_own(place);
    load_residents(place.matrix(qkv, 3, 0), pitch, place.matrix(gradient, 1, 0), place.width, place);

    #pragma unroll 1
    for (int turn = 0; turn < TURNS; turn++, place = next(place)) {
        Rows keys, values;
        take(keys, coming[0], place), take(values, coming[1], place);
        Sums key_sums, value_sums;
        Scores weights[CHUNK / TILE], grads[CHUNK / TILE];
        for_each_chunk(
            [&](int first, auto count) {
                queries.multiply_transposed<count.value>(weights, keys, first);
                output_grads.multiply_transposed<count.value>(grads, values, first);
            },
            [&](int first, auto count) {
                constexpr int COUNT = count.value;
                pin<COUNT * TILE>(weights[0][0]), pin<COUNT * TILE>(grads[0][0]);
                if (first == LOAD_AT) load_own(next(place));
                UNROLL for (int t = 0; t < COUNT; t++)
                    differentiate_columns(weights[t], grads[t], shared->row_terms + first + t * TILE, scale * LOG2_E);
                u32 rounded_weights[COUNT][2][2], rounded_grads[COUNT][2][2];
                round(rounded_weights, weights), round(rounded_grads, grads);
                begin_products();
                output_grads.accumulate(value_sums, rounded_weights, first);
                queries.accumulate(key_sums, rounded_grads, first);
            });
        pin<HEAD>(key_sums[0]), pin<HEAD>(value_sums[0]);
        if (!place.active()) continue;
        store_shuffled_gradient(result, partials, 1, key_sums, scale, place);
        store_shuffled_gradient(result, partials, 2, value_sums, 1, place);
    }
}
#endif
