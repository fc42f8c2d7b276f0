use std::sync::Arc;

use half::{bf16, f16};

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
        Format::Q8 => half(0) * signed(2 + i),
        Format::Q4K => {
            let (group, packed) = (i / 32, &block[4..16]);
            let six_bits = |which: usize| match group {
                0..4 => packed[4 * which + group] & 63,
                _ => packed[4 + group] >> (4 * which) & 15 | packed[4 * which + group - 4] >> 6 << 4,
            };
            let code = block[16 + group / 2 * 32 + i % 32] >> (group % 2 * 4) & 15;
            half(0) * f64::from(six_bits(0)) * f64::from(code) - half(2) * f64::from(six_bits(1))
        }
        Format::Q6K => {
            let low = block[i / 128 * 64 + i % 64] >> (i % 128 / 64 * 4) & 15;
            let high = block[128 + i / 128 * 32 + i % 32] >> (i % 128 / 32 * 2) & 3;
            half(208) * signed(192 + i / 16) * (f64::from(high << 4 | low) - 32.0)
        }
    }
}

/// A random matrix on the host with values of about `size`, and the values of the rows that it repeats.
pub(crate) fn random(
    format: Format,
    [rows, columns]: [usize; 2],
    size: f32,
    rng: &mut Rng,
) -> Result<(Matrix, Vec<f64>)> {
    // Even, so that the blocks of the 4-bit formats repeat too.
    const PERIOD: usize = 14;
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
        let scales: &[(usize, f32)] = match format {
            Format::Q8 => &[(0, 64.0)],
            Format::Q4K => &[(0, 256.0), (2, 32.0)],
            Format::Q6K => &[(208, 1024.0)],
            _ => &[],
        };
        for (at, typical) in scales {
            let scale = f16::from_f32(size / typical * (0.5 + rng.uniform() as f32));
            codes[start + at..][..2].copy_from_slice(&scale.to_le_bytes());
        }
    }
    let scale = if format == Format::Int8 { size / 64.0 } else { 2.0 * size };
    let scales: Vec<f32> =
        (0..format.scales([PERIOD, columns])).map(|_| scale * (0.5 + rng.uniform() as f32)).collect();
    let repeats = rows.div_ceil(PERIOD).max(1);
    let matrix =
        Matrix::new(format, [repeats * PERIOD, columns], Arc::new(codes.repeat(repeats)), scales.repeat(repeats))?;
    let values = (0..PERIOD * columns).map(|index| value(&matrix.raw, index / columns, index % columns)).collect();
    Ok((matrix.rows(0..rows), values))
}

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    for format in Format::ALL {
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
