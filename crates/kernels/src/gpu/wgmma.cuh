// Hopper's asynchronous tensor-core instructions. Four warps multiply 64 rows together, and each has 16 of them in the
// registers that `mma.sync` would use.
#pragma once
#include "mma.cuh"

enum Swizzle : u64 { NO_SWIZZLE = 0, SWIZZLE_128 = 1, SWIZZLE_64 = 2, SWIZZLE_32 = 3 };

// An operand in shared memory. PTX calls the two distances, in bytes, the leading and the stride offset.
INLINE u64 descriptor(u32 address, u32 leading, u32 stride, Swizzle swizzle) {
    return (address >> 4 & 0x3fff) | leading >> 4 << 16 | (u64)(stride >> 4) << 32 | swizzle << 62;
}

// The operand `bytes` further on. Only the low word changes, which halves the instructions.
INLINE u64 advanced(u64 operand, u32 bytes) {
    asm("mov.b64 %0, {%1, %2};" : "=l"(operand) : "r"((u32)operand + bytes / 16), "r"((u32)(operand >> 32)));
    return operand;
}

// Before a batch of products whose registers other instructions have touched.
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until no more than `PENDING` batches are still running.
template <int PENDING = 0> INLINE void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// The compiler does not know that products finish late. This keeps it from moving uses of `sums` across a wait.
template <int N> INLINE void pin(float* sums) {
    UNROLL for (int i = 0; i < N / 2; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

// Four squares of 8 by 8 from the registers of `mma`. Lane `i` says where row `i % 8` of square `i / 8` goes.
INLINE void store_matrices(void* row, u32 first, u32 second, u32 third, u32 fourth) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)), "r"(first), "r"(second), "r"(third), "r"(fourth) : "memory");
}

#define SUMS_8(I) "+f"(sums[I]), "+f"(sums[I + 1]), "+f"(sums[I + 2]), "+f"(sums[I + 3])
#define SUMS_16(I) SUMS_8(I), SUMS_8(I + 4)
#define SUMS_32(I) SUMS_16(I), SUMS_16(I + 8)
#define SUMS_48(I) SUMS_32(I), SUMS_16(I + 16)
#define SUMS_64(I) SUMS_32(I), SUMS_32(I + 16)
#define SUMS_72(I) SUMS_64(I), SUMS_8(I + 32)
#define SUMS_128(I) SUMS_64(I), SUMS_64(I + 32)
#define SUMS_256(I) SUMS_128(I), SUMS_128(I + 64)

#define TEN(T) ",%" #T "0,%" #T "1,%" #T "2,%" #T "3,%" #T "4,%" #T "5,%" #T "6,%" #T "7,%" #T "8,%" #T "9"
#define NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_32 NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_48 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_64 NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_72 NAMES_64 ",%32,%33,%34,%35"
#define NAMES_128 NAMES_16 ",%8,%9" TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) ",%60,%61,%62,%63"
#define NAMES_256 \
    NAMES_16 ",%8,%9" TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"

#define WGMMA_AS(TYPE, N, ADD, OPERANDS, ...)                                                                     \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." \
                 TYPE "." TYPE " {" NAMES_##N "}, " OPERANDS "; }"                                                \
                 : SUMS_##N(0)                                                                                    \
                 : __VA_ARGS__)
#define WGMMA(...)                                                \
    if constexpr (ELEMENT == BF16) WGMMA_AS("bf16", __VA_ARGS__); \
    else WGMMA_AS("f16", __VA_ARGS__)

// `N` columns of `sums` become `a b`, plus what they were if `add`. In memory `b` has a row for each column of the
// result, or with `ROW_MAJOR` one for each of the 16 terms.
template <int N, bool ROW_MAJOR> INLINE void multiply(float* sums, const u32 (&low)[2], const u32 (&high)[2], u64 b, int add) {
#define INPUTS "r"(add), "r"(low[0]), "r"(low[1]), "r"(high[0]), "r"(high[1]), "l"(b), "n"((int)ROW_MAJOR)
    static_assert(N == 16 || N == 32 || N == 48 || N == 64 || N == 72 || N == 128, "no instruction is spelt out for this width");
    if constexpr (N == 16) { WGMMA(16, "%8", "{%9,%10,%11,%12}, %13, add, 1, 1, %14", INPUTS); }
    if constexpr (N == 32) { WGMMA(32, "%16", "{%17,%18,%19,%20}, %21, add, 1, 1, %22", INPUTS); }
    if constexpr (N == 48) { WGMMA(48, "%24", "{%25,%26,%27,%28}, %29, add, 1, 1, %30", INPUTS); }
    if constexpr (N == 64) { WGMMA(64, "%32", "{%33,%34,%35,%36}, %37, add, 1, 1, %38", INPUTS); }
    if constexpr (N == 72) { WGMMA(72, "%36", "{%37,%38,%39,%40}, %41, add, 1, 1, %42", INPUTS); }
    if constexpr (N == 128) { WGMMA(128, "%64", "{%65,%66,%67,%68}, %69, add, 1, 1, %70", INPUTS); }
#undef INPUTS
}

// The same with `a` in shared memory too, where with `A_TRANSPOSED` it has a row for each term.
template <int N, bool ROW_MAJOR, bool A_TRANSPOSED = false> INLINE void multiply(float* sums, u64 a, u64 b, int add) {
#define INPUTS "r"(add), "l"(a), "l"(b), "n"((int)A_TRANSPOSED), "n"((int)ROW_MAJOR)
    static_assert(N == 16 || N == 32 || N == 64 || N == 72 || N == 256, "no instruction is spelt out for this width");
    if constexpr (N == 16) { WGMMA(16, "%8", "%9, %10, add, 1, 1, %11, %12", INPUTS); }
    if constexpr (N == 32) { WGMMA(32, "%16", "%17, %18, add, 1, 1, %19, %20", INPUTS); }
    if constexpr (N == 64) { WGMMA(64, "%32", "%33, %34, add, 1, 1, %35, %36", INPUTS); }
    if constexpr (N == 72) { WGMMA(72, "%36", "%37, %38, add, 1, 1, %39, %40", INPUTS); }
    if constexpr (N == 256) { WGMMA(256, "%128", "%129, %130, add, 1, 1, %131, %132", INPUTS); }
#undef INPUTS
}
