// A step of weights on its way from memory to the left operand of `mma.sync`.
//
// That operand has sixteen lines, so a tile with a gate is eight rows of each matrix. The order of a sum's terms is free,
// so a lane takes neighbouring bytes of its rows and the same columns of its token, with no shuffle between.
#pragma once
#include "line.cuh"

// Columns in a unit and in a step, and the 16-byte pieces of a row's step. A step of records is one record.
constexpr int UNIT = 64, STEP = UNIT * UNITS, PIECES = REPACKED ? LAYOUT.bytes() / 16 : UNITS * (NIBBLES ? 2 : BYTES ? 4 : 8);

// A block's rows, in tiles of even height. So only the first `lines` of each half of a tile may be in use.
struct Slab {
    int first, end, steps, lines, height, tiles;

    INLINE Slab(const Operands& p, int lines, u32 block, u32 blocks)
        : first(boundary(p, block, blocks)), end(boundary(p, block + 1, blocks)), steps((u32)p.weights[0].columns / STEP), lines(lines),
          height(p.gated ? lines : 2 * lines), tiles((u32)(end - first + height - 1) / height) {}

    static INLINE int boundary(const Operands& p, u32 block, u32 blocks) {
        u32 rows = p.weights[0].rows;
        return rows / blocks * block + min(block, rows % blocks);
    }

    // It may be past the end.
    INLINE int row(int tile, int line) const { return first + tile * height + line / 8 * (height - lines) + line % 8; }

    // How many tiles have a row on `line`. What is computed from the others is never stored.
    INLINE int tiles_with(int line) const { return line % 8 < lines ? (u32)(end - row(0, line) + height - 1) / height : 0; }
};

// A warp's place in its block's work. There are no more warps than steps, so each has a part in every tile.
struct Cursor {
    int tile = 0, step = threadIdx.x / 32;

    // Returns whether that was its last step in the tile.
    INLINE bool advance(const Slab& slab) {
        bool last = (step += WARPS) >= slab.steps;
        step -= last ? slab.steps : 0, tile += last;
        return last;
    }
};

// One step of a tile, as it is stored. The twin of `step` in tensor_cores.rs.
struct alignas(16) Stage {
    uint4 pieces[16][PIECES];
    Words<UNITS> scales[NIBBLES ? 16 : 1];

    // Lines are shuffled so that the lanes which read together meet different banks.
    static INLINE int place(int line, int piece) { return PIECES < 8 || REPACKED ? piece : piece ^ (NIBBLES ? line % 4 * 2 : line % 2 * 4); }
};

// `SIZE` bytes that one lane copies in every step. All that can be is worked out once, or addressing would take more
// instructions than the products.
template <int SIZE> struct Copy {
    const u8* source;
    u32 target;
    int tiles;

    INLINE void settle() { asm volatile("" : "+l"(source), "+r"(target), "+r"(tiles)); }

    INLINE void start(u32 stage, u32 offset, int tile) const {
#define COPY_IF(FORM) asm volatile("{ .reg .pred on; setp.lt.s32 on, %2, %3; @on cp.async." FORM " [%0], [%1], %4; }" \
                                   ::"r"(stage + target), "l"(source + offset), "r"(tile), "r"(tiles), "n"(SIZE) : "memory")
        if (SIZE == 16) COPY_IF("cg.shared.global.L2::256B");
        else COPY_IF("ca.shared.global");
    }
};

// Fills a warp's stages with its steps in turn.
struct Fetcher {
    Copy<16> pieces[(PIECES + 1) / 2];
    Copy<4 * UNITS> scales;
    Cursor next;

    INLINE Fetcher(const Operands& p, const Slab& slab) {
        const int lane = threadIdx.x % 32;
        UNROLL for (int i = 0; i < (PIECES + 1) / 2; i++) {
            int line = (32 * i + lane) / PIECES, piece = (32 * i + lane) % PIECES, row = slab.row(0, line);
            pieces[i] = {(line < 8 ? p.weights[0].row(row) : p.weights[1].row(row)) + 16 * piece, 16u * (line * PIECES + Stage::place(line, piece)), slab.tiles_with(line)};
            if (PIECES % 2 && line >= 16) pieces[i].tiles = 0;
            pieces[i].settle();
        }
        if (!NIBBLES) return;
        const float* first = lane < 8 ? p.weights[0].block_scale(slab.row(0, lane), 0) : p.weights[1].block_scale(slab.row(0, lane), 0);
        scales = {(const u8*)first, 16u * 16 * PIECES + 4 * UNITS * lane, lane < 16 ? slab.tiles_with(lane) : 0};
        scales.settle();
    }

    INLINE void refill(const Stage& stage, const Slab& slab) {
        u32 steps = next.tile * slab.height * slab.steps + next.step;
        UNROLL for (const auto& copy : pieces) copy.start(shared_address(&stage), steps * 16 * PIECES, next.tile);
        if (NIBBLES) scales.start(shared_address(&stage), steps * 4 * UNITS, next.tile);
        asm volatile("cp.async.commit_group;" ::: "memory");
        next.advance(slab);
    }
};

// The two values of each byte of 4-bit codes, once for every bank.
struct PairTable {
    u32 pairs[NIBBLES ? 256 : 1][32];

    INLINE void fill(const float* values) {
        const int lane = threadIdx.x % 32;
        u32 own = pack(PACKED, values[lane % 16], 0);
        for (int high = threadIdx.x / 32; high < 16; high += WARPS) {
            u32 first = __shfl_sync(~0u, own, high);
            UNROLL for (int low = 0; low < 16; low++) pairs[16 * high + low][lane] = first | __shfl_sync(~0u, own, low) << 16;
        }
    }

    // A dot product picks the byte and makes an address of it in one instruction.
    INLINE u32 look_up(u32 codes, int byte) const {
        return *(const u32*)((const u8*)pairs + __dp4a(codes, 128u << 8 * byte, threadIdx.x % 32 * 4));
    }
};

// Where in a unit this lane's two runs of eight columns are.
INLINE int run_column(int run) { return NATIVE ? 32 * run + threadIdx.x % 4 * 8 : threadIdx.x % 4 * 16 + 8 * run; }

// One lane's share of one line for one step.
struct Share {
    Words<NIBBLES ? 2 : BYTES ? 4 : 8> words[UNITS];
    Words<UNITS> scales;

    INLINE void read(const Stage& stage, int half) {
        const int line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
        auto piece = [&](int index) { return &stage.pieces[8 * half + line][Stage::place(line, index)]; };
        if constexpr (NIBBLES) {
            scales = stage.scales[8 * half + line];
            UNROLL for (int unit = 0; unit < UNITS; unit++) ((Words<2>*)words)[unit] = ((const Words<2>*)piece(2 * unit + quarter / 2))[quarter % 2];
        } else UNROLL for (int i = 0; i < PIECES / 4; i++) {
            ((Words<4>*)words)[i] = *(const Words<4>*)piece(4 * i + quarter);
        }
    }

    // For floats that are not of the compute type: straight from memory, through f32.
    INLINE void unpack(const Matrix& matrix, int row, int start) {
        UNROLL for (int run = 0; run < 2 * UNITS; run++) {
            float values[8];
            load_run(matrix, FORMAT, row, start + run / 2 * UNIT + run_column(run % 2), values);
            UNROLL for (int i = 0; i < 4; i++) ((u32*)words)[4 * run + i] = pack(PACKED, values[2 * i], values[2 * i + 1]);
        }
    }

    // Columns `2 * index` and the next as `PACKED`, without their scale.
    INLINE u32 pair(int unit, int index, const PairTable& table) const {
        if constexpr (NIBBLES) {
            return table.look_up(words[unit].at[index / 4], index % 4);
        } else if constexpr (BYTES) {
            // A byte in the mantissa of 2^23 converts faster than the conversion instruction does.
            auto number = [&](int byte) { return __uint_as_float(__byte_perm(words[unit].at[index / 2] ^ 0x80808080, 0x4b000000, 0x7440 + byte)) - 8388736.0f; };
            float low = number(index % 2 * 2), high = number(index % 2 * 2 + 1);
            return PACKED == BF16 ? __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632) : pack(PACKED, low, high);
        } else {
            return words[unit].at[index];
        }
    }
};

INLINE void read(Share& share, const Stage& stage, int half) { share.read(stage, half); }
INLINE void read(Line& line, const Stage& stage, int half) { line.read((const u8*)stage.pieces[8 * half + threadIdx.x % 32 / 4]); }
