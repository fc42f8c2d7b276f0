// `wgmma` at the width that a kernel is compiled for, which is any multiple of 8. wgmma.cuh has the widths that kernels mix.
#pragma once
#include "wgmma.cuh"

// The numbers of the instruction's operands that are sums, after the first four.
#define OPERANDS_8(F)
#define OPERANDS_16(F) OPERANDS_8(F) F(7, 8, 9, 10)
#define OPERANDS_24(F) OPERANDS_16(F) F(11, 12, 13, 14)
#define OPERANDS_32(F) OPERANDS_24(F) F(15, 16, 17, 18)
#define OPERANDS_40(F) OPERANDS_32(F) F(19, 20, 21, 22)
#define OPERANDS_48(F) OPERANDS_40(F) F(23, 24, 25, 26)
#define OPERANDS_56(F) OPERANDS_48(F) F(27, 28, 29, 30)
#define OPERANDS_64(F) OPERANDS_56(F) F(31, 32, 33, 34)
#define OPERANDS_72(F) OPERANDS_64(F) F(35, 36, 37, 38)
#define OPERANDS_80(F) OPERANDS_72(F) F(39, 40, 41, 42)
#define OPERANDS_88(F) OPERANDS_80(F) F(43, 44, 45, 46)
#define OPERANDS_96(F) OPERANDS_88(F) F(47, 48, 49, 50)
#define OPERANDS_104(F) OPERANDS_96(F) F(51, 52, 53, 54)
#define OPERANDS_112(F) OPERANDS_104(F) F(55, 56, 57, 58)
#define OPERANDS_120(F) OPERANDS_112(F) F(59, 60, 61, 62)
#define OPERANDS_128(F) OPERANDS_120(F) F(63, 64, 65, 66)
#define OPERANDS_136(F) OPERANDS_128(F) F(67, 68, 69, 70)
#define OPERANDS_144(F) OPERANDS_136(F) F(71, 72, 73, 74)
#define OPERANDS_152(F) OPERANDS_144(F) F(75, 76, 77, 78)
#define OPERANDS_160(F) OPERANDS_152(F) F(79, 80, 81, 82)
#define OPERANDS_168(F) OPERANDS_160(F) F(83, 84, 85, 86)
#define OPERANDS_176(F) OPERANDS_168(F) F(87, 88, 89, 90)
#define OPERANDS_184(F) OPERANDS_176(F) F(91, 92, 93, 94)
#define OPERANDS_192(F) OPERANDS_184(F) F(95, 96, 97, 98)

#define NAME_FOUR(A, B, C, D) ",%" #A ",%" #B ",%" #C ",%" #D
#define BIND_FOUR(A, B, C, D) , SUMS_8(A - 3)

// The inputs are bound as outputs, so that their numbers do not depend on the width.
#define WGMMA_OF_WIDTH(TYPE, N)                                                                             \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %2, 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." \
                 TYPE "." TYPE " {%3,%4,%5,%6" OPERANDS_##N(NAME_FOUR) "}, %0, %1, add, 1, 1, 0, 0; }"       \
                 : "+l"(a), "+l"(b), "+r"(add), SUMS_8(0) OPERANDS_##N(BIND_FOUR))
#define WGMMA_OF_EXPANDED(...) WGMMA_OF_WIDTH(__VA_ARGS__)

// `multiply<WIDTH, false>`, with both operands in shared memory.
INLINE void multiply_whole_width(float (&sums)[WIDTH / 2], u64 a, u64 b, int add) {
    if constexpr (ELEMENT == BF16) WGMMA_OF_EXPANDED("bf16", WIDTH);
    else WGMMA_OF_EXPANDED("f16", WIDTH);
}
