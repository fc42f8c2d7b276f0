//! How a GPU keeps the formats whose own layout its lanes could not read side by side. The twin of `record.cuh`.
//!
//! A row is a record for every 256 columns: a plane with the low bits of the codes, one with their high bits, and a
//! header with the scales. Nothing is rounded. Four lanes share a record, and lane `q` has the 32 columns from `32 q`
//! on in each half of it, which are its 64 codes.

use std::array::from_fn;

use rayon::prelude::*;

use super::blocks::{Blocks, Levels, STRIP, Scales, with_blocks};
use super::cpu::at;
use super::format::FP8_BLOCK;
use super::{Format, Raw};
use crate::Simd;
use crate::gpu::twin::twin;

/// The rows in one task.
const GRAIN: usize = 64;
/// Every record's number is above this, and every other format's below.
const RECORDS: usize = 1 << 16;

/// What a record's code stands for.
#[derive(Clone, Copy)]
#[repr(i64)]
enum Meaning {
    Unsigned,
    Centred,
    Table,
    E4M3,
}

twin!(meanings_are_cudas: enum Meaning in "record.cuh" { Unsigned as UNSIGNED, Centred as CENTRED, Table as TABLE, E4M3 as E4M3 });

/// The first four take 16 bytes, and the others 8 for each lane.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
#[repr(i64)]
enum Header {
    /// Two f16 scales for each lane.
    Halves,
    /// An f32 scale for each half of the record.
    Floats,
    /// A scale with a zero point for each half of the record.
    WideZeroPoints,
    /// The first 16 bytes of a Q4_K block.
    SixBits,
    /// Two f16 scales, each with an f16 offset.
    HalfPairs,
    /// Two scales with zero points.
    ZeroPoints,
    /// An f16 unit, and four signed multiples of it.
    SignedBytes,
    /// Two f16 units, and four bytes that each have a scale below a minimum.
    NibblePairs,
}

twin!(headers_are_cudas: enum Header in "record.cuh" {
    Halves as HALVES, Floats as FLOATS, WideZeroPoints as WIDE_ZERO_POINTS, SixBits as SIX_BITS, HalfPairs as HALF_PAIRS,
    ZeroPoints as ZERO_POINTS, SignedBytes as SIGNED_BYTES, NibblePairs as NIBBLE_PAIRS
});

/// The layout of a format's records.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    low_bits: usize,
    high_bits: usize,
    meaning: Meaning,
    header: Header,
}

impl Format {
    /// `None` if a GPU keeps it as it is.
    pub(crate) const fn record(self) -> Option<Record> {
        match (self, self.blocks()) {
            (Self::Fp8, _) => {
                Some(Record { low_bits: 8, high_bits: 0, meaning: Meaning::E4M3, header: Header::Floats })
            }
            (_, Some(blocks)) => Some(Record::of(blocks)),
            (_, None) => None,
        }
    }

    /// What CUDA sources know its layout by.
    pub(crate) fn layout(self) -> usize {
        self.record().map_or(self as usize, |Record { low_bits, high_bits, meaning, header }| {
            RECORDS | low_bits | high_bits << 4 | (meaning as usize) << 8 | (header as usize) << 12
        })
    }
}

impl Record {
    const fn of(blocks: Blocks) -> Self {
        let meaning = match blocks.levels {
            Levels::Unsigned => Meaning::Unsigned,
            Levels::Centred | Levels::Signed => Meaning::Centred,
            Levels::Iq4 => Meaning::Table,
        };
        let header = match blocks.scales {
            Scales::Half => Header::Halves,
            Scales::HalfAndOffset => Header::HalfPairs,
            Scales::ZeroPoint if blocks.len == STRIP / 2 => Header::WideZeroPoints,
            Scales::ZeroPoint => Header::ZeroPoints,
            Scales::Q4K => Header::SixBits,
            Scales::Q2K => Header::NibblePairs,
            Scales::Q3K | Scales::Q6K | Scales::Iq4Xs => Header::SignedBytes,
        };
        Self { low_bits: blocks.low.bits, high_bits: blocks.high_bits(), meaning, header }
    }

    #[inline(always)]
    fn header_start(self) -> usize {
        STRIP / 8 * (self.low_bits + self.high_bits)
    }

    #[inline(always)]
    pub(crate) fn bytes(self) -> usize {
        self.header_start() + if self.header < Header::HalfPairs { 16 } else { 32 }
    }

    pub(crate) fn row_bytes(self, columns: usize) -> usize {
        columns.div_ceil(STRIP) * self.bytes()
    }

    /// The records of a matrix on the host. Past the end of a row they hold zeros.
    pub(crate) fn pack(self, simd: Simd, matrix: &Raw) -> Vec<u8> {
        let row_bytes = self.row_bytes(matrix.columns);
        let mut packed = vec![0; matrix.rows * row_bytes];
        packed.par_chunks_mut(GRAIN * row_bytes).enumerate().for_each(|(task, rows)| {
            for (row, records) in (task * GRAIN..).zip(rows.chunks_mut(row_bytes)) {
                simd.run(
                    #[inline(always)]
                    || {
                        with_blocks!(
                            matrix.format,
                            [Q4_0 Q4_1 Q5_0 Q5_1 Q8 Q2K Q3K Q4K Q5K Q6K Iq4Nl Iq4Xs Int4By32 Int4By128 Int8By32],
                            BLOCKS => pack_blocks(BLOCKS, matrix.row(row), records),
                            self.pack_fp8(matrix, row, records)
                        )
                    },
                );
            }
        });
        packed
    }

    fn pack_fp8(self, matrix: &Raw, row: usize, records: &mut [u8]) {
        let strips = matrix.row(row).chunks(STRIP).zip((0..).step_by(STRIP));
        for ((strip, left), record) in strips.zip(records.chunks_mut(self.bytes())) {
            let mut codes = [0; STRIP];
            codes[..strip.len()].copy_from_slice(strip);
            write_plane(&codes, 0, 8, record);
            let scales = record[self.header_start()..].as_chunks_mut().0;
            for (scale, column) in scales.iter_mut().zip((left..left + strip.len()).step_by(FP8_BLOCK)) {
                *scale = matrix.scale(row, column).to_le_bytes();
            }
        }
    }
}

#[inline(always)]
fn pack_blocks(blocks: Blocks, row: &[u8], records: &mut [u8]) {
    let layout = Record::of(blocks);
    for (strip, record) in blocks.strips(row, &mut None).zip(records.chunks_mut(layout.bytes())) {
        let mut codes = [[0; 16]; 16];
        for (index, codes) in codes.iter_mut().enumerate() {
            *codes = blocks.codes(strip, 16 * index);
        }
        let codes = at(codes.as_flattened(), 0);
        write_plane(codes, 0, layout.low_bits, record);
        write_plane(codes, layout.low_bits, layout.high_bits, &mut record[STRIP / 8 * layout.low_bits..]);
        write_header(blocks, layout.header, strip, &mut record[layout.header_start()..]);
    }
}

/// Writes `bits` of each code, from bit `lowest` on. A lane's codes go four at a time into the bytes of a word, above
/// the four before them. Its words come in pieces of up to four, and the lanes' pieces take turns.
#[inline(always)]
fn write_plane(codes: &[u8; STRIP], lowest: usize, bits: usize, plane: &mut [u8]) {
    let (mask, piece) = (((1 << bits) - 1) * 0x0101_0101, (2 * bits).min(4));
    for lane in 0..4 {
        for word in 0..2 * bits {
            let mut packed = 0;
            for layer in 0..8 / bits {
                let quad = word * 8 / bits + layer;
                let four = u32::from_le_bytes(*at(codes, quad / 8 * 128 + 32 * lane + quad % 8 * 4));
                packed |= (four >> lowest & mask) << (layer * bits);
            }
            let place = (word / piece * 4 + lane) * piece + word % piece;
            plane[4 * place..][..4].copy_from_slice(&packed.to_le_bytes());
        }
    }
}

#[inline(always)]
fn write_header(blocks: Blocks, kind: Header, strip: &[u8], header: &mut [u8]) {
    let mut from_both_halves = |lanes: usize, bytes: usize| {
        for (index, target) in header.chunks_mut(bytes).take(2 * lanes).enumerate() {
            target.copy_from_slice(&blocks.block(strip, index % 2 * 128 + index / 2 * 32)[..bytes]);
        }
    };
    match (kind, blocks.scales.multiples(strip)) {
        (Header::SixBits, _) => header.copy_from_slice(&strip[..16]),
        (Header::Halves, _) => from_both_halves(4, 2),
        (Header::WideZeroPoints, _) => from_both_halves(1, 4),
        (_, None) => from_both_halves(4, 4),
        (_, Some(multiples)) => {
            for (lane, target) in header.chunks_mut(8).enumerate() {
                let numbers: [u8; 4] = from_fn(|index| {
                    let sixteen = index / 2 * 8 + 2 * lane + index % 2;
                    multiples.scales[sixteen] | multiples.minima[sixteen] << 4
                });
                target[..4].copy_from_slice(multiples.units.as_flattened());
                target[4..].copy_from_slice(&numbers);
            }
        }
    }
}
