// The tensor-core instructions of Ampere and later, on operands of the 16-bit type `ELEMENT`.
#pragma once
#include "common.cuh"

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

INLINE void copy_async(void* target, const void* source, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source), "r"(valid ? 16 : 0));
}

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

#define LOAD_MATRICES_4(FORM, b, pointer)                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])                        \
                 : "r"(shared_address(pointer)))
#define LOAD_MATRICES_2(FORM, b, pointer) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" FORM ".shared.b16 {%0,%1}, [%2];" : "=r"(b[0]), "=r"(b[1]) : "r"(shared_address(pointer)))
