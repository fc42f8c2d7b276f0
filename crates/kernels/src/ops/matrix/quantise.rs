//! Quantises a matrix on the host, to the codes and scales that bitsandbytes gives.

use std::sync::Arc;

use super::format::BLOCK;
use super::{Format, Matrix, cpu};
use crate::cpu::lanes::with_lanes;
use crate::cpu::math::max_of;
use crate::{Backend, Error, Result, Simd};

/// Rows in one task. An even number, so that a task begins with a whole block.
const GRAIN: usize = 64;

impl Backend {
    /// The host's `matrix` as [`Format::Nf4`] or [`Format::Int8`].
    pub fn quantise(&self, matrix: &Matrix, format: Format) -> Result<Matrix> {
        let (simd, shape @ [rows, columns]) = (self.simd().unwrap_or_else(Simd::detect), matrix.shape());
        if !matches!(format, Format::Nf4 | Format::Int8) {
            return Err(Error::input(format!("cannot quantise to {format}")));
        }
        format.check_columns(columns)?;
        matrix.host_parts()?;
        let parts = simd.map(rows, GRAIN, |rows| {
            with_lanes!(simd, V => {
                let (mut codes, mut scales) = (Vec::with_capacity(format.bytes([GRAIN, columns])), Vec::new());
                let mut runs = Vec::new();
                cpu::unpack_rows::<V>(&matrix.raw, rows, 0..columns, &mut runs);
                if format == Format::Int8 {
                    for row in cpu::flat(&runs).chunks(columns.next_multiple_of(cpu::RUN)) {
                        scales.push(int8(&row[..columns], &mut codes));
                    }
                } else {
                    for block in cpu::flat(&runs).chunks(BLOCK) {
                        scales.push(nf4(block, &mut codes));
                    }
                }
                (codes, scales)
            })
        });
        let (codes, scales): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        Matrix::new(format, shape, Arc::new(codes.concat()), scales.concat())
    }
}

/// Infinite if a value is NaN, so that a damaged weight cannot turn into a plausible one.
#[inline(always)]
fn largest(values: &[f32]) -> f32 {
    max_of(values, |value| if value.is_nan() { f32::INFINITY } else { value.abs() })
}

#[inline(always)]
fn int8(row: &[f32], codes: &mut Vec<u8>) -> f32 {
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    const SHIFT: f32 = 12_582_912.0;
    let (largest, start) = (largest(row), codes.len());
    let factor = 127.0 / largest.max(1e-30);
    codes.resize(start + row.len(), 0);
    for (code, value) in codes[start..].iter_mut().zip(row) {
        *code = (value * factor + SHIFT).to_bits() as u8;
    }
    largest / 127.0
}

#[inline(always)]
fn nf4(block: &[f32], codes: &mut Vec<u8>) -> f32 {
    let (largest, table) = (largest(block), Format::Nf4.table());
    let factor = 1.0 / largest.max(1e-38);
    for run in block.as_chunks::<{ cpu::RUN }>().0 {
        let mut indices = [0u32; cpu::RUN];
        for pair in table.windows(2) {
            for (index, value) in indices.iter_mut().zip(run) {
                *index += u32::from(value * factor > (pair[0] + pair[1]) / 2.0);
            }
        }
        codes.extend(indices.as_chunks().0.iter().map(|[high, low]| (high << 4 | low) as u8));
    }
    largest
}
