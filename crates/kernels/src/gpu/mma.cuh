// The tensor-core instructions of Ampere and later, on operands of the type `ELEMENT`. They take f32 as TF32.
#pragma once
#include "common.cuh"

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Fills 16 bytes: the first `bytes` from `source`, and the rest with zeros.
INLINE void copy_bytes_async(void* target, const void* source, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source), "r"(bytes));
}

INLINE void copy_async(void* target, const void* source, bool valid) { copy_bytes_async(target, source, valid ? 16 : 0); }

template <bool FIRST, typename A, typename B> struct Either { typedef A Type; };
template <typename A, typename B> struct Either<false, A, B> { typedef B Type; };

// One operand, and two neighbours in registers.
constexpr bool TF32 = ELEMENT == F32;
typedef Either<TF32, float, u16>::Type Value;
typedef Either<TF32, float2, u32>::Type Pair;
constexpr int VALUES_PER_COPY = 16 / sizeof(Value);

INLINE float2 values_of(u32 pair) { return unpack(ELEMENT, pair); }
INLINE float2 values_of(float2 pair) { return pair; }

#define MMA(SHAPE, TYPE, OPERANDS, ...)                                                                              \
    asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE ".f32 {%0,%1,%2,%3}, " OPERANDS ", {%0,%1,%2,%3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                             \
        : __VA_ARGS__)

INLINE void mma16(float (&c)[4], const u32 (&low)[2], const u32 (&high)[2], u32 b0, u32 b1) {
    if (ELEMENT == BF16) MMA("m16n8k16", "bf16", "{%4,%5,%6,%7}, {%8,%9}", "r"(low[0]), "r"(low[1]), "r"(high[0]), "r"(high[1]), "r"(b0), "r"(b1));
    else MMA("m16n8k16", "f16", "{%4,%5,%6,%7}, {%8,%9}", "r"(low[0]), "r"(low[1]), "r"(high[0]), "r"(high[1]), "r"(b0), "r"(b1));
}

INLINE void mma8(float (&c)[4], const u32 (&a)[2], u32 b) {
    if (ELEMENT == BF16) MMA("m16n8k8", "bf16", "{%4,%5}, {%6}", "r"(a[0]), "r"(a[1]), "r"(b));
    else MMA("m16n8k8", "f16", "{%4,%5}, {%6}", "r"(a[0]), "r"(a[1]), "r"(b));
}

// TF32 gives a lane terms `i` and `i + 4`. The order of a sum is free, so here they are neighbours, as in 16 bits.
INLINE void mma8(float (&c)[4], const float2 (&a)[2], float2 b) {
    MMA("m16n8k8", "tf32", "{%4,%5,%6,%7}, {%8,%9}", "r"(__float_as_uint(a[0].x)), "r"(__float_as_uint(a[1].x)),
        "r"(__float_as_uint(a[0].y)), "r"(__float_as_uint(a[1].y)), "r"(__float_as_uint(b.x)), "r"(__float_as_uint(b.y)));
}

// A square of 8 by 8, of which each lane has two values.
INLINE u32 transposed(u32 square) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(square));
    return square;
}

#define LOAD_MATRICES_4(FORM, b, pointer)                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])                        \
                 : "r"(shared_address(pointer)))
#define LOAD_MATRICES_2(FORM, b, pointer) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" FORM ".shared.b16 {%0,%1}, [%2];" : "=r"(b[0]), "=r"(b[1]) : "r"(shared_address(pointer)))
