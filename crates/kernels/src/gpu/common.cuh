// Types and helpers of every kernel. It includes no CUDA header, so NVRTC alone can compile it.
#pragma once

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define KERNEL extern "C" __global__
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INFINITY __int_as_float(0x7f800000)

constexpr float LOG2_E = 1.4426950408889634f;

// States the size and offsets of a struct that Rust declares too. twin.rs holds Rust to the same line.
#define TWIN(Struct, size, offsets)                                                   \
    namespace twin_of_##Struct {                                                      \
    using Twin = Struct;                                                              \
    static_assert(sizeof(Twin) == size && offsets, #Struct " is not laid out as in Rust"); \
    }                                                                                 \
    static_assert(true)
#define AT(field, offset) (__INTADDR__(&((Twin*)0)->field) == offset)

// The twins of `Element`, `Buffer` and `View` in memory.rs.
enum Element : i64 { F32, BF16, F16, U8, U32 };
static_assert(sizeof(Element) == 8 && F32 == 0 && BF16 == 1 && F16 == 2 && U8 == 3 && U32 == 4);

struct Buffer {
    char* data;
    i64 len;
    Element element;
};
TWIN(Buffer, 24, AT(data, 0) && AT(len, 8) && AT(element, 16));

struct View {
    Buffer buffer;
    i64 dims[4];
    i64 strides[4];
};
TWIN(View, 88, AT(buffer, 0) && AT(dims, 24) && AT(strides, 56));

INLINE i64 offset(const View& view, i64 matrix, i64 row, i64 column) {
    return matrix / view.dims[1] * view.strides[0] + matrix % view.dims[1] * view.strides[1] + row * view.strides[2] +
           column * view.strides[3];
}

INLINE i64 thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

// Rounds two values to nearest even and packs them, the first in the low half.
INLINE u32 pack(i64 element, float low, float high) {
    u32 bits;
#if __CUDA_ARCH__ >= 800
    if (element == BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
#else
    auto narrow = [element](float value) -> u32 {
        u32 wide = __float_as_uint(value);
        if (element == BF16) return value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
        u16 half;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
        return half;
    };
    bits = narrow(low) | narrow(high) << 16;
#endif
    return bits;
}

INLINE float2 unpack(i64 element, u32 bits) {
    if (element == BF16) return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u)};
    float2 pair;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(bits));
    return pair;
}

template <int N> struct alignas(N >= 4 ? 16 : 4 * N) Words { u32 at[N]; };

// Loads N values with the widest instructions. Hot kernels pass a constant `element`, which removes the branches.
template <int N> INLINE void load(const Buffer& buffer, i64 element, i64 index, float (&values)[N]) {
    if (element == F32) {
        Words<N> words = *(const Words<N>*)(buffer.data + 4 * index);
        UNROLL for (int i = 0; i < N; i++) values[i] = __uint_as_float(words.at[i]);
    } else if constexpr (N == 1) {
        values[0] = element == U8 ? (unsigned char)buffer.data[index] : unpack(element, ((const u16*)buffer.data)[index]).x;
    } else {
        Words<N / 2> words = *(const Words<N / 2>*)(buffer.data + 2 * index);
        UNROLL for (int i = 0; i < N / 2; i++) {
            float2 pair = unpack(element, words.at[i]);
            values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
        }
    }
}

template <int N> INLINE void store(const Buffer& buffer, i64 element, i64 index, const float (&values)[N]) {
    if (element == F32) {
        Words<N> words;
        UNROLL for (int i = 0; i < N; i++) words.at[i] = __float_as_uint(values[i]);
        *(Words<N>*)(buffer.data + 4 * index) = words;
    } else if constexpr (N == 1) {
        ((u16*)buffer.data)[index] = pack(element, values[0], 0);
    } else {
        Words<N / 2> words;
        UNROLL for (int i = 0; i < N / 2; i++) words.at[i] = pack(element, values[2 * i], values[2 * i + 1]);
        *(Words<N / 2>*)(buffer.data + 2 * index) = words;
    }
}

INLINE void prefetch(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

INLINE float get(const Buffer& buffer, i64 index) {
    float value[1];
    load(buffer, buffer.element, index, value);
    return value[0];
}

INLINE float get(const View& view, i64 matrix, i64 row, i64 column) {
    return get(view.buffer, offset(view, matrix, row, column));
}

INLINE void set(const Buffer& buffer, i64 index, float value) {
    float values[1] = {value};
    store(buffer, buffer.element, index, values);
}

// Over each `SIZE` neighbouring lanes.
template <int SIZE, typename T> INLINE T team_sum(T value) {
    UNROLL for (int distance = SIZE / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

template <typename T> INLINE T warp_sum(T value) { return team_sum<32>(value); }

INLINE float warp_max(float value) {
    UNROLL for (int distance = 16; distance > 0; distance /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
    return value;
}

// Gives the block's totals to every thread that `wants` them. `scratch` may be used again only after another barrier.
template <typename T, int N> INLINE void block_sum(T (&values)[N], T (&scratch)[32][N], bool wants = true) {
    UNROLL for (int i = 0; i < N; i++) values[i] = warp_sum(values[i]);
    if (threadIdx.x % 32 == 0) UNROLL for (int i = 0; i < N; i++) scratch[threadIdx.x / 32][i] = values[i];
    __syncthreads();
    if (!wants) return;
    UNROLL for (int i = 0; i < N; i++) values[i] = 0;
    for (int warp = 0; warp < blockDim.x / 32; warp++) UNROLL for (int i = 0; i < N; i++) values[i] += scratch[warp][i];
}

// The twin of `draw` in rng.rs.
INLINE u64 draw(u64 seed, u64 index) {
    u64 bits = seed + 0x9e3779b97f4a7c15ull * (index + 1);
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return bits ^ bits >> 31;
}

// One instruction each. They treat subnormal numbers as zero.
INLINE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

INLINE float fast_inverse(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

INLINE float relu(float x) { return x < 0 ? 0 : x; }

INLINE float silu(float x) { return x / (1 + expf(-x)); }

// For 16-bit values. Without the division's branch, a thread's values overlap.
INLINE float fast_silu(float x) { return x * fast_inverse(1 + fast_exp2(-LOG2_E * x)); }

// A kernel launched with `Launch::overlapping` may start early on Hopper and later. Until this call it may read only
// what no kernel writes, and write nothing.
INLINE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
