// A block takes a row. Its shortlist gives the highest logit, and a bound that several hundred tokens reach.
#include "common.cuh"

// The twins of the constants in shortlist.cu and mod.rs.
constexpr int STRIPES = 128, KEPT = 4, RECORD = 2 * KEPT + 1;
constexpr u32 DRAW = ~0u, NOTHING = ~0u - 1;
constexpr int THREADS = 1024, WARPS = THREADS / 32, MAX_CANDIDATES = 2048, UNDECIDED = -1;

// As `Pick::words` in mod.rs writes it.
struct Pick {
    double uniform;
    u32 token, tokens, top_k;
    float temperature, top_p, min_p;
};
static_assert(sizeof(Pick) == 32);

struct Candidate {
    float logit;
    int token;
};

__shared__ Candidate found[MAX_CANDIDATES], sorted[MAX_CANDIDATES];
__shared__ double masses[WARPS];
__shared__ int count, likeliest;

struct Row {
    const float* logits;
    Pick pick;
    float max;

    // The factor must stay finite at the smallest temperatures, since the likeliest token's zero meets it.
    INLINE float weight(float logit) const { return fast_exp2((logit - max) * fminf(LOG2_E / pick.temperature, 3e38f)); }

    // Warp `w` leaves in `masses[w]` the sum of `mass(token, logit)` over the `w`th part of the tokens from `begin` to `end`.
    template <typename Mass> INLINE double weigh_parts(int begin, int end, int part, Mass mass) const {
        const int first = begin + threadIdx.x / 32 * part, last = min(end, first + part);
        double sum = 0;
        for (int token = first + threadIdx.x % 32; token < last; token += 8 * 32) {
            float values[8], run = 0;
            UNROLL for (int i = 0; i < 8; i++) values[i] = token + 32 * i < last ? logits[token + 32 * i] : -INFINITY;
            UNROLL for (int i = 0; i < 8; i++) run += values[i] > -INFINITY ? mass(token + 32 * i, values[i]) : 0;
            sum += run;
        }
        sum = warp_sum(sum);
        __syncthreads();
        if (threadIdx.x % 32 == 0) masses[threadIdx.x / 32] = sum;
        __syncthreads();
        return warp_sum(masses[threadIdx.x % 32]);
    }

    // Counts off the tokens that reach `lowest` in the order of their ids, in a 32nd as many each round.
    INLINE int draw_by_id(float lowest) const {
        auto mass = [&](int, float logit) {
            const float own = weight(logit);
            return logit >= lowest && own >= pick.min_p ? own : 0;
        };
        int begin = 0, end = pick.tokens;
        double remaining = -1;
        while (end - begin > 1) {
            const int part = (end - begin + WARPS - 1) / WARPS;
            const double total = weigh_parts(begin, end, part, mass), own = masses[threadIdx.x % 32];
            if (remaining < 0) remaining = pick.uniform * total;
            double through = own;
            UNROLL for (int distance = 1; distance < 32; distance *= 2) {
                const double earlier = __shfl_up_sync(~0u, through, distance);
                if (threadIdx.x % 32 >= distance) through += earlier;
            }
            // Rounding may leave `remaining` just past the last part that has any weight.
            const u32 weighty = __ballot_sync(~0u, own > 0), beyond = __ballot_sync(~0u, own > 0 && through > remaining);
            const int chosen = beyond ? __ffs(beyond) - 1 : 31 - __clz(weighty | 1);
            remaining = fmax(remaining - __shfl_sync(~0u, through - own, chosen), 0.0);
            begin += chosen * part, end = min(end, begin + part);
        }
        return begin;
    }

    // Fills `sorted` with the tokens that reach `bound`, likeliest first, and returns the weight of the whole row.
    INLINE double gather(float bound) const {
        const double total = weigh_parts(0, pick.tokens, (pick.tokens + WARPS - 1) / WARPS, [&](int token, float logit) {
            if (logit >= bound) {
                const int place = atomicAdd(&count, 1);
                if (place < MAX_CANDIDATES) found[place] = {logit, token};
            }
            return weight(logit);
        });
        if (count <= MAX_CANDIDATES) for (int index = threadIdx.x; index < count; index += THREADS) {
            const Candidate own = found[index];
            int rank = 0;
            for (int other = 0; other < count; other++) {
                const Candidate rival = found[other];
                rank += rival.logit > own.logit || (rival.logit == own.logit && rival.token < own.token);
            }
            sorted[rank] = own;
        }
        __syncthreads();
        return total;
    }

    // The fewest of the first `len` candidates whose weights reach `goal`, or one more than `len`. `sum` gets those weights.
    INLINE int reaching(double goal, int len, double& sum) const {
        sum = 0;
        for (int index = 0; index < len; index++) {
            sum += weight(sorted[index].logit);
            if (sum >= goal) return index + 1;
        }
        return len + 1;
    }

    // One thread counts off the first `len` candidates. `total` is the weight that top-p takes its share of.
    INLINE int draw_by_rank(int len, double total) const {
        double sum;
        if (pick.top_k) reaching(INFINITY, len, total);
        int kept = reaching(pick.top_p * total, len, sum);
        if (kept > len) return UNDECIDED;
        while (kept > 1 && weight(sorted[kept - 1].logit) < pick.min_p) sum -= weight(sorted[--kept].logit);
        return sorted[min(reaching(pick.uniform * sum, kept, sum), kept) - 1].token;
    }

    // Only the first thread's answer counts.
    INLINE int draw(float bound) const {
        if (likeliest >= pick.tokens) return UNDECIDED;
        if (pick.temperature == 0) return likeliest;
        if (!pick.top_k && pick.top_p == 1) return draw_by_id(-INFINITY);
        const double total = gather(bound);
        if (count > MAX_CANDIDATES || count < pick.top_k) return UNDECIDED;
        if (pick.top_p == 1) return draw_by_id(sorted[pick.top_k - 1].logit);
        if (threadIdx.x > 0) return UNDECIDED;
        int len = pick.top_k ? pick.top_k : count;
        while (len < count && sorted[len].logit == sorted[len - 1].logit) len++;
        return draw_by_rank(len, total);
    }
};

KERNEL void __launch_bounds__(THREADS) pick(Buffer logits, Buffer shortlists, Buffer picks, Buffer records, i64 width) {
    const float* stripes = (const float*)shortlists.data + (i64)blockIdx.x * STRIPES * RECORD;
    // Every warp works these out for itself.
    float max = -INFINITY, bound = INFINITY, sum = 0;
    for (int stripe = threadIdx.x % 32; stripe < STRIPES; stripe += 32) {
        max = fmaxf(max, stripes[stripe * RECORD]);
        bound = fminf(bound, stripes[stripe * RECORD]);
    }
    max = warp_max(max), bound = -warp_max(-bound);
    for (int stripe = threadIdx.x % 32; stripe < STRIPES; stripe += 32)
        sum += stripes[stripe * RECORD + 2 * KEPT] * expf(stripes[stripe * RECORD] - max);
    sum = warp_sum(sum);

    if (threadIdx.x == 0) count = 0, likeliest = width;
    __syncthreads();
    const float* entry = stripes + threadIdx.x / KEPT * RECORD + threadIdx.x % KEPT;
    if (threadIdx.x < STRIPES * KEPT && entry[0] == max) atomicMin(&likeliest, (int)entry[KEPT]);
    __syncthreads();

    const Row row = {(const float*)logits.data + blockIdx.x * width, ((const Pick*)picks.data)[blockIdx.x], max};
    const bool is_finite = fabsf(max) < INFINITY && sum < INFINITY;
    int token = UNDECIDED;
    if (is_finite && row.pick.token == DRAW) token = row.draw(bound);
    else if (is_finite && row.pick.token != NOTHING) token = row.pick.token;
    if (threadIdx.x == 0) ((float4*)records.data)[blockIdx.x] = {(float)token, token < 0 ? 0 : row.logits[token], max, sum};
}
