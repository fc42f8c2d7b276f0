// One lane's share of 256 columns of a row of weights, on its way to the left operand of `mma.sync`.
//
// Four lanes share a row. A quantised weight is worked out in f32 and rounded once, as if it had been unpacked to memory.
#pragma once
#include "mma.cuh"
#include "operands.cuh"

// The 16-bit type that weights are in on their way. TF32 holds either exactly, and f16 has as many digits as it.
constexpr Element PACKED = !TF32 ? (Element)ELEMENT : (i64)FORMAT == BF16 ? BF16 : F16;
constexpr bool NATIVE = (i64)FORMAT == PACKED, BYTES = (i64)FORMAT == INT8, NIBBLES = (i64)FORMAT == NF4 || (i64)FORMAT == FP4;
constexpr bool REPACKED = (i64)FORMAT >= RECORDS;
// bitsandbytes' codes are in the order of a low plane already. A row's scale of int8 is left to the kernel.
constexpr Record LAYOUT = REPACKED ? (i64)FORMAT : NIBBLES ? records(4, 0, TABLE, FLOATS) : records(8, 0, CENTRED, FLOATS);
constexpr int LOW_BITS = REPACKED || NIBBLES || BYTES ? LAYOUT.low_bits : 16, HIGH_BITS = LAYOUT.high_bits;
// The bytes of 256 columns, a lane's runs of eight columns in them, and how many of those are neighbours.
constexpr int LINE_BYTES = REPACKED ? LAYOUT.bytes() : RECORD / 8 * LOW_BITS, RUNS = 8, NEIGHBOURS = REPACKED ? 4 : 16 / LOW_BITS;

struct Line {
    u32 low[2 * LOW_BITS], high[HIGH_BITS ? 2 * HIGH_BITS : 1];
    uint4 header;

    // Where a run of this lane begins.
    static INLINE int column(int run) { return 8 * ((run / NEIGHBOURS * 4 + threadIdx.x % 4) * NEIGHBOURS + run % NEIGHBOURS); }

    template <int BITS> static INLINE void read_plane(u32* words, const u8* plane) {
        constexpr int PIECE = BITS == 1 ? 2 : 4;
        UNROLL for (int first = 0; first < 2 * BITS; first += PIECE) {
            const Words<PIECE> piece = *(const Words<PIECE>*)(plane + word_offset(BITS, threadIdx.x % 4, first));
            UNROLL for (int i = 0; i < PIECE; i++) words[first + i] = piece.at[i];
        }
    }

    INLINE void read(const u8* record) {
        constexpr Record layout = LAYOUT;
        read_plane<LOW_BITS>(low, record);
        if constexpr (HIGH_BITS > 0) read_plane<HIGH_BITS>(high, record + layout.high_start());
        header = layout.read_header(record, threadIdx.x % 4);
    }

    // From a matrix that is kept as it was stored. `bytes` and `scales` begin at this step, and so many `columns` are left.
    INLINE void read_stored(const u8* bytes, const float* scales, int columns) {
        UNROLL for (int piece = 0; piece < LOW_BITS / 2; piece++) {
            const int first = column(piece * NEIGHBOURS);
            Words<4> words = {};
            if (first < columns) words = *(const Words<4>*)(bytes + first * LOW_BITS / 8);
            UNROLL for (int i = 0; i < 4; i++) low[4 * piece + i] = words.at[i];
            if (NIBBLES) (piece == 0 ? header.x : header.y) = first < columns ? __float_as_uint(scales[first / 64]) : 0;
        }
    }

    INLINE u32 codes(int quad) const {
        const u32 below = four_codes(low[quad * LOW_BITS / 8], LOW_BITS, quad);
        if constexpr (HIGH_BITS > 0) return below | four_codes(high[quad * HIGH_BITS / 8], HIGH_BITS, quad) << LOW_BITS;
        return BYTES ? below ^ 0x80808080 : below;
    }

    // 256 more than a byte of `codes`. A dot product puts it into the mantissa in one instruction, beside the other units' work.
    static INLINE float plus_256(u32 codes, int byte) {
        const u32 factors = 0x8000u << byte % 2 * 16, exponent = 0x43800000;
        return __uint_as_float(byte < 2 ? __dp2a_lo(factors, codes, exponent) : __dp2a_hi(factors, codes, exponent));
    }

    INLINE float weight(int run, int index, const float* table) const {
        constexpr Record layout = LAYOUT;
        // bitsandbytes has neighbours in one byte, the high half first.
        const u32 four = codes(2 * run + (NIBBLES ? 1 - index % 2 : index / 4));
        const int byte = NIBBLES ? index / 2 : index % 4;
        if constexpr (BYTES) return plus_256(four, byte) - 384;
        const Factors by = layout.factors(header, threadIdx.x % 4, run / 2);
        if constexpr (LAYOUT.meaning == TABLE) return by.scale * *(const float*)((const u8*)table + __dp4a(four, 4u << 8 * byte, 0u));
        if constexpr (LAYOUT.meaning == E4M3) {
            const float2 levels = from_e4m3(four >> byte / 2 * 16);
            return by.scale * (byte % 2 ? levels.y : levels.x);
        }
        return fmaf(plus_256(four, byte), by.scale, fmaf(-256, by.scale, by.offset));
    }

    // Columns `2 * index` and the next of a run, as `PACKED`.
    INLINE u32 pair(int run, int index, const float* table) const {
        if constexpr (NATIVE) {
            return low[4 * run + index];
        } else if constexpr (LOW_BITS == 16) {
            const float2 values = unpack(FORMAT, low[4 * run + index]);
            return pack(PACKED, values.x, values.y);
        } else {
            return pack(PACKED, weight(run, 2 * index, table), weight(run, 2 * index + 1, table));
        }
    }
};

// A run of both halves of a tile. `table` is in shared memory.
INLINE void unpack_run(const Line (&lines)[2], int run, const float* table, u32 (&weights)[4][2]) {
    UNROLL for (int i = 0; i < 8; i++) weights[i / 2][i % 2] = lines[i % 2].pair(run, i / 2, table);
}

// sums += four pairs of weights from each half of a tile, times a run of eight inputs
INLINE void multiply_run(float (&sums)[4], const u32 (*weights)[2], const u16* inputs) {
    uint4 b = *(const uint4*)inputs;
    mma16(sums, weights[0], weights[1], b.x, b.y);
    mma16(sums, weights[2], weights[3], b.z, b.w);
}

INLINE void multiply_run(float (&sums)[4], const u32 (*weights)[2], const float* inputs) {
    float b[8];
    load({(char*)inputs, 8, F32}, F32, 0, b);
    UNROLL for (int i = 0; i < 4; i++) {
        const float2 a[2] = {unpack(PACKED, weights[i][0]), unpack(PACKED, weights[i][1])};
        mma8(sums, a, float2{b[2 * i], b[2 * i + 1]});
    }
}
