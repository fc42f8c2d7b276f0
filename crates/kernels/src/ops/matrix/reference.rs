use std::sync::Arc;

use half::{bf16, f16};

use super::blocks::{Blocks, IQ4_LEVELS, Levels, Scales};
use super::{Format, Matrix, Raw};
use crate::suite::Trial;
use crate::{Precision, Result, Rng};

/// One value of a matrix on the host, by the definition of its format.
#[inline]
pub(crate) fn value(matrix: &Raw, row: usize, column: usize) -> f64 {
    let [len, size] = matrix.format.unit();
    let (block, i) = (&matrix.row(row)[(column >> len.ilog2()) * size..][..size], column & (len - 1));
    let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f64();
    let signed = |at: usize| f64::from(block[at].cast_signed());
    match matrix.format {
        Format::F32 => f32::from_le_bytes([block[0], block[1], block[2], block[3]]).into(),
        Format::Bf16 => bf16::from_le_bytes([block[0], block[1]]).to_f32().into(),
        Format::F16 => half(0),
        Format::Int8 => signed(0) * f64::from(matrix.scale(row, column)),
        Format::Nf4 | Format::Fp4 => {
            let code = block[i / 2] >> (4 - i % 2 * 4) & 15;
            f64::from(matrix.format.table()[usize::from(code)]) * f64::from(matrix.scale(row, column))
        }
        Format::Fp8 => e4m3(block[i]) * f64::from(matrix.scale(row, column)),
        format => format.blocks().map_or(f64::NAN, |blocks| value_in_block(blocks, block, i)),
    }
}

fn e4m3(code: u8) -> f64 {
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f64::from(code & 7) / 8.0);
    let size = if exponent == 0 { fraction * 2f64.powi(-6) } else { (1.0 + fraction) * 2f64.powi(exponent - 7) };
    if code < 0x80 { size } else { -size }
}

fn value_in_block(blocks: Blocks, block: &[u8], index: usize) -> f64 {
    let half = |bytes: &[u8]| f16::from_le_bytes([bytes[0], bytes[1]]).to_f64();
    let code = blocks.low.get(block, index) | blocks.high.map_or(0, |high| high.get(block, index) << blocks.low.bits);
    let level = match blocks.levels {
        Levels::Unsigned | Levels::Centred => f64::from(code) - f64::from(blocks.centre()),
        Levels::Signed => code.cast_signed().into(),
        Levels::Iq4 => IQ4_LEVELS[usize::from(code)].into(),
    };
    match (blocks.scales.multiples(block), blocks.scales) {
        (Some(multiples), _) => {
            let [scale, minimum] =
                [multiples.scales, multiples.minima].map(|numbers| numbers[index / 16].cast_signed());
            half(&multiples.units[0]) * f64::from(scale) * level - half(&multiples.units[1]) * f64::from(minimum)
        }
        (None, Scales::ZeroPoint) => {
            f64::from(f32::from_le_bytes([0, block[1], block[2], block[3]])) * (level - f64::from(block[0]))
        }
        (None, Scales::HalfAndOffset) => half(block) * level + half(&block[2..]),
        (None, _) => half(block) * level,
    }
}

/// Gives a block of random bytes scales under which its values are of about `size`.
fn tame(blocks: Blocks, block: &mut [u8], size: f32, rng: &mut Rng) {
    let bits = blocks.low.bits + blocks.high_bits();
    let range = if blocks.levels == Levels::Iq4 { 256.0 } else { f32::from(1u16 << bits) };
    let mut about = |typical: f32| size / typical * (0.5 + rng.uniform() as f32);
    let halves: &[(usize, f32)] = match blocks.scales {
        Scales::Half => &[(0, range / 4.0)],
        Scales::HalfAndOffset => &[(0, range / 4.0), (2, -0.5)],
        Scales::Q2K => &[(80, 12.0), (82, 8.0)],
        Scales::Q3K => &[(108, 32.0)],
        Scales::Q4K => &[(0, 16.0 * range), (2, 32.0)],
        Scales::Q6K => &[(208, 1024.0)],
        Scales::Iq4Xs => &[(0, 1024.0)],
        Scales::ZeroPoint => {
            block[0] &= blocks.low.mask();
            return block[1..4].copy_from_slice(&about(range / 2.0).to_le_bytes()[1..]);
        }
    };
    for &(at, typical) in halves {
        block[at..][..2].copy_from_slice(&f16::from_f32(about(typical)).to_le_bytes());
    }
}

/// The rows after which a [`random`] matrix repeats. Even, so that the blocks of the 4-bit formats repeat too.
pub(crate) const PERIOD: usize = 14;

/// A random matrix on the host with values of about `size`, and the values of the rows that it repeats.
pub(crate) fn random(
    format: Format,
    [rows, columns]: [usize; 2],
    size: f32,
    rng: &mut Rng,
) -> Result<(Matrix, Vec<f64>)> {
    let [len, unit_bytes] = format.unit();
    let mut codes = Vec::new();
    for _ in 0..PERIOD * columns / len {
        let start = codes.len();
        match format {
            Format::F32 => codes.extend((size * rng.normal()).to_le_bytes()),
            Format::Bf16 => codes.extend(bf16::from_f32(size * rng.normal()).to_le_bytes()),
            Format::F16 => codes.extend(f16::from_f32(size * rng.normal()).to_le_bytes()),
            _ => codes.extend((0..unit_bytes).map(|_| rng.bits() as u8)),
        }
        if let Some(blocks) = format.blocks() {
            tame(blocks, &mut codes[start..], size, rng);
        }
    }
    if format == Format::Fp8 {
        codes.iter_mut().filter(|code| **code & 0x7f == 0x7f).for_each(|nan| *nan -= 1);
    }
    let scale = if matches!(format, Format::Int8 | Format::Fp8) { size / 64.0 } else { 2.0 * size };
    let scales: Vec<f32> =
        (0..format.scales([PERIOD, columns])).map(|_| scale * (0.5 + rng.uniform() as f32)).collect();
    let repeats = rows.div_ceil(PERIOD).max(1);
    let matrix =
        Matrix::new(format, [repeats * PERIOD, columns], Arc::new(codes.repeat(repeats)), scales.repeat(repeats))?;
    let values = (0..PERIOD * columns).map(|index| value(&matrix.raw, index / columns, index % columns)).collect();
    Ok((matrix.rows(0..rows), values))
}

/// Checks the formats that a GPU repacks, or the others.
pub(crate) fn check(trial: &mut Trial, repacked: bool) -> Result<()> {
    for format in Format::ALL.into_iter().filter(|format| format.is_repacked() == repacked) {
        let (rows, columns) = (trial.rows.min(40) / 2 + 1, trial.width.next_multiple_of(format.unit()[0]));
        let (host, values) = random(format, [rows + 1, columns], 1.0, &mut trial.rng)?;
        let matrix = trial.backend.place(vec![host])?[0].rows(1..rows + 1);
        let row = |row: usize| values.iter().copied().cycle().skip((1 + row.min(rows - 1)) * columns).take(columns);
        let all = trial.backend.unpack(&matrix, None, trial.precision)?;
        trial.expect(&format!("{format} values"), &all, &(0..rows).flat_map(row).collect::<Vec<_>>())?;

        let chosen = &[u32::MAX, 0, rows as u32 / 2][..trial.rows.min(3)];
        let some = trial.backend.unpack(&matrix, Some(&trial.indices(chosen)?), Precision::F32)?;
        let expected: Vec<f64> = chosen.iter().flat_map(|&index| row(index as usize)).collect();
        trial.expect(&format!("{format} rows"), &some, &expected)?;
    }
    Ok(())
}
