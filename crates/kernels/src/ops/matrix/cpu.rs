//! Unpacks rows into registers, 32 values at a time.

use std::ops::Range;

use super::blocks::{Blocks, Levels, STRIP, q4_k_numbers, with_blocks};
use super::{Format, Raw};
use crate::cpu::lanes::{Lanes, array, prefetch_past};

/// 32 values on whole cache lines. A row's last run is filled up with zeros.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(crate) struct Run(pub(crate) [[f32; 16]; 2]);

pub(crate) const RUN: usize = 32;

#[inline(always)]
pub(crate) fn flat(runs: &[Run]) -> &[f32] {
    // SAFETY: a run is 32 floats with no padding.
    unsafe { std::slice::from_raw_parts(runs.as_ptr().cast(), runs.len() * RUN) }
}

#[inline(always)]
pub(crate) fn flat_mut(runs: &mut [Run]) -> &mut [f32] {
    // SAFETY: as above.
    unsafe { std::slice::from_raw_parts_mut(runs.as_mut_ptr().cast(), runs.len() * RUN) }
}

/// Replaces `runs` with `columns` of `rows`. It is compiled once for each instruction set, since it holds every format.
#[inline(never)]
pub(crate) fn unpack_rows<V: Lanes>(matrix: &Raw, rows: Range<usize>, columns: Range<usize>, runs: &mut Vec<Run>) {
    V::LEVEL.run(
        #[inline(always)]
        || fill_runs::<V>(matrix, rows, columns, runs),
    );
}

#[inline(always)]
fn fill_runs<V: Lanes>(matrix: &Raw, rows: Range<usize>, columns: Range<usize>, runs: &mut Vec<Run>) {
    let width = columns.len().div_ceil(RUN);
    runs.clear();
    runs.reserve(rows.len() * width);
    let mut slots = runs.spare_capacity_mut().iter_mut();
    let room = slots.len();
    for row in rows {
        unpack::<V>(
            matrix,
            row,
            columns.clone(),
            #[inline(always)]
            |[low, high]| _ = slots.next().map(|slot| slot.write(Run([low.to_array(), high.to_array()]))),
        );
    }
    let written = room - slots.len();
    // SAFETY: that many slots were written, from the first on. `push` would spill the registers around its growth.
    unsafe { runs.set_len(written) };
}

/// Gives `take` each run of `columns`, which begin at a multiple of 256, in order.
#[inline(always)]
pub(crate) fn unpack<V: Lanes>(matrix: &Raw, row: usize, columns: Range<usize>, mut take: impl FnMut([V; 2])) {
    let format = matrix.format;
    let bytes = &matrix.row(row)[format.row_bytes(columns.start)..format.row_bytes(columns.end)];
    macro_rules! each_block {
        ($len:literal, $block:ident => $body:expr) => {{
            let (blocks, rest) = bytes.as_chunks::<$len>();
            for $block in blocks {
                prefetch_past($block);
                $body;
            }
            if !rest.is_empty() {
                let mut padded = [0; $len];
                padded[..rest.len()].copy_from_slice(rest);
                let $block = &padded;
                $body;
            }
        }};
    }
    // A block's scales take long to unpack, so those of several blocks are begun before the first is needed.
    macro_rules! scales_first {
        ($len:literal, $factors:ident, $values:ident) => {{
            let mut factors = Factors([[[0.0; 16]; 2]; 4]);
            for blocks in bytes.as_chunks::<$len>().0.chunks(4) {
                for (block, factors) in blocks.iter().zip(&mut factors.0) {
                    *factors = $factors::<V>(block);
                }
                // From memory a broadcast is free, and from a register it competes with the unpacking.
                for (block, factors) in blocks.iter().zip(&std::hint::black_box(&factors).0) {
                    prefetch_past(block);
                    $values(block, factors, &mut take);
                }
            }
        }};
    }
    match format {
        Format::F32 => each_block!(128, block => take([from_f32(at(block, 0)), from_f32(at(block, 64))])),
        Format::Bf16 => each_block!(64, block => take([V::from_bf16(at(block, 0)), V::from_bf16(at(block, 32))])),
        Format::F16 => each_block!(64, block => take([V::from_f16(at(block, 0)), V::from_f16(at(block, 32))])),
        Format::Int8 => {
            let scale = V::splat(matrix.scale(row, 0));
            each_block!(32, block => take(scaled_bytes(block, scale)));
        }
        Format::Nf4 | Format::Fp4 => {
            let table = V::load(&format.table());
            for (index, block) in bytes.as_chunks::<16>().0.iter().enumerate() {
                prefetch_past(block);
                let values = table.mul(V::splat(matrix.scale(row, columns.start + RUN * index)));
                take([values.lookup(V::nibbles(at(block, 0))), values.lookup(V::nibbles(at(block, 8)))]);
            }
        }
        Format::Fp8 => {
            for (index, block) in bytes.as_chunks::<RUN>().0.iter().enumerate() {
                prefetch_past(block);
                let scale = V::splat(256.0 * matrix.scale(row, columns.start + RUN * index));
                let halves: [[u8; 2]; RUN] = array(|lane| e4m3_over_256(block[lane]).to_le_bytes());
                let halves = halves.as_flattened();
                take([V::from_f16(at(halves, 0)).mul(scale), V::from_f16(at(halves, 32)).mul(scale)]);
            }
        }
        // The commonest types have faster ways of their own.
        Format::Q8 => each_block!(34, block => take(scaled_bytes(at(block, 2), V::splat_f16(*at(block, 0))))),
        Format::Q4K => scales_first!(144, q4_k_factors, q4_k),
        Format::Q6K => scales_first!(210, q6_k_factors, q6_k),
        _ => with_blocks!(
            format,
            [Q4_0 Q4_1 Q5_0 Q5_1 Q2K Q3K Q5K Iq4Nl Iq4Xs Int4By32 Int4By128 Int8By32],
            BLOCKS => as_described(BLOCKS, V::load(&format.table()), bytes, &mut take),
            unreachable!("{format} has no blocks")
        ),
    }
}

/// The bits of an f16 that is 256 times smaller than the E4M3 `code`, which must be no NaN.
#[inline(always)]
fn e4m3_over_256(code: u8) -> u16 {
    (i16::from(code.cast_signed()) << 7).cast_unsigned() & 0xbf80
}

/// For any blocks whose codes are not signed.
#[inline(always)]
fn as_described<V: Lanes>(blocks: Blocks, table: V, bytes: &[u8], take: &mut impl FnMut([V; 2])) {
    let (mut padded, mut runs_left) = (None, bytes.len() / blocks.bytes * blocks.len / RUN);
    for strip in blocks.strips(bytes, &mut padded) {
        let strip = &strip[..blocks.strip_bytes()];
        prefetch_past(strip);
        let [scales, offsets] = blocks.factors::<V>(strip);
        let (scales, offsets) = std::hint::black_box((scales.to_array(), offsets.to_array()));
        for run in 0..STRIP / RUN {
            if blocks.len < STRIP && runs_left == 0 {
                return;
            }
            runs_left -= 1;
            let mut values = [table; 2];
            for (sixteen, value) in (2 * run..).zip(&mut values) {
                let (block, first) = (blocks.block(strip, 16 * sixteen), 16 * sixteen % blocks.len);
                let mut codes = blocks.low.lanes::<V>(block, first, 0);
                if let Some(high) = blocks.high {
                    codes = V::or(codes, high.lanes::<V>(block, first, blocks.low.bits));
                }
                let levels = if blocks.levels == Levels::Iq4 { table.lookup(codes) } else { V::from_integers(codes) };
                *value = levels.mul_add(V::splat(scales[sixteen]), V::splat(offsets[sixteen]));
            }
            take(values);
        }
    }
}

/// The scales and offsets of four K-quant blocks.
#[repr(align(64))]
struct Factors([[[f32; 16]; 2]; 4]);

#[inline(always)]
pub(crate) fn at<const N: usize>(bytes: &[u8], start: usize) -> &[u8; N] {
    &bytes[start..start + N].as_chunks().0[0]
}

#[inline(always)]
fn from_f32<V: Lanes>(bytes: &[u8; 64]) -> V {
    let mut values = [0.0; 16];
    for (value, bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = f32::from_le_bytes(*bytes);
    }
    V::load(&values)
}

#[inline(always)]
fn scaled_bytes<V: Lanes>(bytes: &[u8; 32], scale: V) -> [V; 2] {
    [V::from_i8(at(bytes, 0)).mul(scale), V::from_i8(at(bytes, 16)).mul(scale)]
}

#[inline(always)]
fn q4_k_factors<V: Lanes>(block: &[u8; 144]) -> [[f32; 16]; 2] {
    let numbers = V::from_i8(at(q4_k_numbers(block).map(u32::to_le_bytes).as_flattened(), 0));
    let [scale, minimum] = [*at(block, 0), (u16::from_le_bytes(*at(block, 2)) ^ 0x8000).to_le_bytes()];
    [numbers.mul(V::splat_f16(scale)).to_array(), numbers.mul(V::splat_f16(minimum)).to_array()]
}

#[inline(always)]
fn q4_k<V: Lanes>(block: &[u8; 144], [scales, offsets]: &[[f32; 16]; 2], take: &mut impl FnMut([V; 2])) {
    for pair in 0..4 {
        let (low, high) = (V::bytes(at(block, 16 + 32 * pair)), V::bytes(at(block, 32 + 32 * pair)));
        for half in 0..2 {
            let (scale, offset) = (V::splat(scales[2 * pair + half]), V::splat(offsets[8 + 2 * pair + half]));
            let (low, high) = (V::shift(low, 4 * half as i32), V::shift(high, 4 * half as i32));
            take([V::scaled_nibbles(low, scale, offset), V::scaled_nibbles(high, scale, offset)]);
        }
    }
}

#[inline(always)]
fn q6_k_factors<V: Lanes>(block: &[u8; 210]) -> [[f32; 16]; 2] {
    let scales = V::from_i8(at(block, 192)).mul(V::splat_f16(*at(block, 208)));
    [scales.to_array(), scales.mul(V::splat(-32.0)).to_array()]
}

#[inline(always)]
fn q6_k<V: Lanes>(block: &[u8; 210], [scales, offsets]: &[[f32; 16]; 2], take: &mut impl FnMut([V; 2])) {
    for half in 0..2 {
        for quarter in 0..4 {
            let mut values = [V::splat(0.0); 2];
            for (part, value) in values.iter_mut().enumerate() {
                let low = V::bytes(at(block, 64 * half + 32 * (quarter % 2) + 16 * part));
                let high = V::bytes(at(block, 128 + 32 * half + 16 * part));
                let low = if quarter < 2 { V::and(low, 15) } else { V::shift(low, 4) };
                let code = V::or(low, V::and(V::shift(high, 2 * quarter as i32 - 4), 0x30));
                let index = 8 * half + 2 * quarter + part;
                *value = V::from_integers(code).mul_add(V::splat(scales[index]), V::splat(offsets[index]));
            }
            take(values);
        }
    }
}
