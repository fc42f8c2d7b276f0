// Records of 256 quantised weights. The twin of record.rs, which packs them and says how.
#pragma once
#include "common.cuh"

typedef unsigned char u8;

constexpr int RECORD = 256;
constexpr i64 RECORDS = 1 << 16;

enum Meaning : i64 { UNSIGNED, CENTRED, TABLE, E4M3 };
static_assert(sizeof(Meaning) == 8 && UNSIGNED == 0 && CENTRED == 1 && TABLE == 2 && E4M3 == 3);

enum Header : i64 { HALVES, FLOATS, WIDE_ZERO_POINTS, SIX_BITS, HALF_PAIRS, ZERO_POINTS, SIGNED_BYTES, NIBBLE_PAIRS };
static_assert(sizeof(Header) == 8 && HALVES == 0 && FLOATS == 1 && WIDE_ZERO_POINTS == 2 && SIX_BITS == 3 &&
     HALF_PAIRS == 4 && ZERO_POINTS == 5 && SIGNED_BYTES == 6 && NIBBLE_PAIRS == 7);

// The number that `Format::layout` gives.
constexpr i64 records(int low_bits, int high_bits, Meaning meaning, Header header) {
    return RECORDS | low_bits | high_bits << 4 | meaning << 8 | header << 12;
}

// A weight is its level times `scale`, plus `offset`.
struct Factors {
    float scale, offset;
};

// Where a lane's word of a plane is.
INLINE int word_offset(int bits, int lane, int word) { return bits == 1 ? 8 * lane + 4 * word : word / 4 * 64 + 16 * lane + word % 4 * 4; }

// A lane's four codes number `quad`, a byte each, from word `quad * bits / 8` of a plane.
INLINE u32 four_codes(u32 word, int bits, int quad) { return word >> quad * bits % 8 & ((1u << bits) - 1) * 0x01010101u; }

// The values of the low two bytes.
INLINE float2 from_e4m3(u32 codes) {
#if __CUDA_ARCH__ >= 890
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((u16)codes));
    return unpack(F16, halves);
#else
    // Its bits are those of an f16 that is 256 times smaller.
    const u32 spread = __byte_perm(codes, 0, 0x1404);
    const float2 small = unpack(F16, spread & 0x80008000 | spread >> 1 & 0x3f803f80);
    return {256 * small.x, 256 * small.y};
#endif
}

// Hot kernels have a constant one, which removes every branch here.
struct Record {
    int low_bits, high_bits;
    Meaning meaning;
    Header header;

    constexpr Record(i64 layout) : low_bits(layout & 15), high_bits(layout >> 4 & 15), meaning((Meaning)(layout >> 8 & 15)), header((Header)(layout >> 12 & 15)) {}

    constexpr int high_start() const { return RECORD / 8 * low_bits; }
    constexpr int header_start() const { return RECORD / 8 * (low_bits + high_bits); }
    constexpr int bytes() const { return header_start() + (header < HALF_PAIRS ? 16 : 32); }

    // The words of the header that a lane needs.
    INLINE uint4 read_header(const u8* record, int lane) const {
        const u8* start = record + header_start();
        if (header == SIX_BITS) return *(const uint4*)start;
        if (header == HALVES) return {((const u32*)start)[lane], 0, 0, 0};
        const uint2 words = ((const uint2*)start)[header < HALF_PAIRS ? 0 : lane];
        return {words.x, words.y, 0, 0};
    }

    // Those of the lane's codes from `16 * sixteen` on.
    INLINE Factors factors(uint4 words, int lane, int sixteen) const {
        const bool is_second = sixteen >= 2;
        const u32 own = is_second ? words.y : words.x, number = words.y >> 8 * sixteen & 255;
        const float2 units = unpack(F16, words.x);
        float scale;
        if (header == HALVES) {
            scale = is_second ? units.y : units.x;
        } else if (header == FLOATS) {
            scale = __uint_as_float(own);
        } else if (header == SIGNED_BYTES) {
            scale = units.x * (signed char)number;
        } else if (header == HALF_PAIRS) {
            return {unpack(F16, own).x, unpack(F16, own).y};
        } else if (header == NIBBLE_PAIRS) {
            return {units.x * (number & 15), -units.y * (number >> 4)};
        } else if (header == SIX_BITS) {
            auto six_bits = [&](u32 first, u32 rest) { return is_second ? rest >> 8 * lane & 15 | first >> 8 * lane + 2 & 48 : first >> 8 * lane & 63; };
            return {units.x * six_bits(words.y, words.w), -units.y * six_bits(words.z, words.w >> 4)};
        } else {
            scale = __uint_as_float(own & ~255u);
            return {scale, -scale * (own & 255)};
        }
        return {scale, meaning == CENTRED ? -scale * (1 << low_bits + high_bits - 1) : 0};
    }

    // Eight values of a row, from a multiple of 8 on.
    INLINE void load_run(const u8* row, const float* table, int column, float (&values)[8]) const {
        const u8* record = row + column / RECORD * bytes();
        const int lane = column / 32 % 4, run = column / 128 % 2 * 4 + column / 8 % 4;
        const Factors by = factors(read_header(record, lane), lane, run / 2);
        UNROLL for (int part = 0; part < 2; part++) {
            const int quad = 2 * run + part;
            auto read = [&](const u8* plane, int bits) { return four_codes(*(const u32*)(plane + word_offset(bits, lane, quad * bits / 8)), bits, quad); };
            const u32 codes = read(record, low_bits) | (high_bits ? read(record + high_start(), high_bits) << low_bits : 0);
            UNROLL for (int i = 0; i < 4; i++) {
                const u32 code = codes >> 8 * i & 255;
                const float level = meaning == TABLE ? table[code] : meaning == E4M3 ? from_e4m3(code).x : (float)code;
                values[4 * part + i] = fmaf(level, by.scale, by.offset);
            }
        }
    }
};
