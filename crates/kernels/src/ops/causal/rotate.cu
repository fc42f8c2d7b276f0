// variant: INPUT=BF16 OUTPUT=BF16 LANES=8 TEAM=8 INTERLEAVED=0
// variant: INPUT=BF16 OUTPUT=F32 LANES=8 TEAM=4 INTERLEAVED=1
// variant: INPUT=F32 OUTPUT=F16 LANES=1 TEAM=32 INTERLEAVED=0
#include "forward_batch.cuh"

// A head's columns, as two runs of `LANES` that hold as many pairs.
struct Pairs {
    float runs[2][LANES];

    static INLINE int start(int first_pair, int run, int dim) { return INTERLEAVED ? 2 * first_pair + run * LANES : first_pair + run * (dim / 2); }

    INLINE Pairs(const Buffer& source, i64 element, i64 head_start, int first_pair, int dim) {
        UNROLL for (int run = 0; run < 2; run++) load(source, element, head_start + start(first_pair, run, dim), runs[run]);
    }

    INLINE float& at(int pair, int side) { return INTERLEAVED ? runs[(2 * pair + side) / LANES][(2 * pair + side) % LANES] : runs[side][pair]; }
};

// The queries' gain, the keys' gain, and a cosine and a sine for each pair: `dim` values each.
extern __shared__ __align__(16) float factors[];

// A block takes a token, and `TEAM` neighbouring threads one of its heads.
KERNEL void __launch_bounds__(512) rotate(Layer layer, Buffer qkv, Buffer query_gain, Buffer key_gain, Buffer frequencies, Buffer queries, float eps, float magnitude) {
    let_next_kernel_start();
    const int query_heads = layer.query_heads, turning = query_heads + layer.key_heads, heads = turning + layer.key_heads, dim = layer.dim;
    const i64 token = blockIdx.x;
    const Place place = layer.place(token);
    const Buffer cache = layer.cached(place, 0, OUTPUT);
    const i64 slot = layer.slot(place, place.position);
    float2* turns = (float2*)(factors + 2 * dim);
    for (int column = threadIdx.x; column < dim; column += blockDim.x) {
        factors[column] = query_gain.data ? ((const float*)query_gain.data)[column] : 1;
        factors[dim + column] = key_gain.data ? ((const float*)key_gain.data)[column] : 1;
        if (column < dim / 2) sincosf(place.position * ((const float*)frequencies.data)[column], &turns[column].y, &turns[column].x);
    }
    __syncthreads();
    wait_for_earlier_kernels();

    const int own_pair = threadIdx.x % TEAM * LANES;
    for (int first_head = 0; first_head < heads; first_head += blockDim.x / TEAM) {
        // Teams past the end take the last head again, because the whole warp must shuffle.
        const int wanted = first_head + threadIdx.x / TEAM, head = min(wanted, heads - 1);
        const i64 from = (token * heads + head) * dim;
        float squares = 0;
        for (int pair = own_pair; pair < dim / 2; pair += TEAM * LANES) {
            Pairs values(qkv, INPUT, from, pair, dim);
            UNROLL for (int i = 0; i < LANES; i++) squares += values.at(i, 0) * values.at(i, 0) + values.at(i, 1) * values.at(i, 1);
        }
        squares = team_sum<TEAM>(squares);
        if (wanted >= heads) continue;

        const float scale = (query_gain.data ? rsqrtf(squares / dim + eps) : 1) * magnitude;
        const bool is_query = head < query_heads;
        const Buffer target = {is_query ? queries.data : cache.data, 0, (Element)OUTPUT};
        const i64 to = is_query ? (token * query_heads + head) * dim : (head - query_heads) * cache.len + slot * dim;
        for (int pair = own_pair; pair < dim / 2; pair += TEAM * LANES) {
            Pairs values(qkv, INPUT, from, pair, dim), gains({(char*)factors, 0, F32}, F32, is_query ? 0 : dim, pair, dim);
            if (head < turning) UNROLL for (int i = 0; i < LANES; i++) {
                const float x = values.at(i, 0) * scale * gains.at(i, 0), y = values.at(i, 1) * scale * gains.at(i, 1);
                const auto [cosine, sine] = turns[pair + i];
                values.at(i, 0) = x * cosine - y * sine;
                values.at(i, 1) = y * cosine + x * sine;
            }
            UNROLL for (int run = 0; run < 2; run++) store(target, OUTPUT, to + Pairs::start(pair, run, dim), values.runs[run]);
        }
    }
}
