use std::fmt;

use serde::{Deserialize, Serialize};

use crate::gpu::twin::twin;
use crate::{Error, Precision, Result};

/// Values that share a scale in the 4-bit formats. Blocks run on from one row into the next.
pub(super) const BLOCK: usize = 64;

/// Quantiles of the normal distribution, from the QLoRA paper.
#[rustfmt::skip]
const NF4: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];
const FP4_TWELFTHS: [f32; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];

/// How a matrix stores its values. `matrix.cuh` has the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(i64)]
pub enum Format {
    /// Plain f32.
    F32,
    /// Plain bf16.
    Bf16,
    /// Plain f16.
    F16,
    /// bitsandbytes: a signed byte times its row's scale.
    Int8,
    /// bitsandbytes: four bits, high half first, that index a table, times a scale for every 64 values.
    Nf4,
    /// As [`Self::Nf4`], with another table.
    Fp4,
    /// ggml's Q8_0: an f16 scale and 32 signed bytes.
    Q8,
    /// ggml's Q4_K: 256 values of four bits, with a 6-bit scale and minimum for every 32.
    Q4K,
    /// ggml's Q6_K: 256 values of six bits, with an 8-bit scale for every 16.
    Q6K,
}

twin!(numbers_are_cudas: enum Format in "matrix.cuh" {
    F32 as F32, Bf16 as BF16, F16 as F16, Int8 as INT8, Nf4 as NF4, Fp4 as FP4, Q8 as Q8_0, Q4K as Q4_K, Q6K as Q6_K
});

impl Format {
    pub(crate) const ALL: [Self; 9] =
        [Self::F32, Self::Bf16, Self::F16, Self::Int8, Self::Nf4, Self::Fp4, Self::Q8, Self::Q4K, Self::Q6K];

    /// What the length of a row must be a multiple of, and the bytes of that many values.
    pub(crate) fn unit(self) -> [usize; 2] {
        match self {
            Self::F32 => [1, 4],
            Self::Bf16 | Self::F16 => [1, 2],
            Self::Int8 => [1, 1],
            Self::Nf4 | Self::Fp4 => [32, 16],
            Self::Q8 => [32, 34],
            Self::Q4K => [256, 144],
            Self::Q6K => [256, 210],
        }
    }

    /// The type of its values, unless it is quantised.
    pub fn precision(self) -> Option<Precision> {
        [Precision::F32, Precision::Bf16, Precision::F16].into_iter().find(|precision| self == (*precision).into())
    }

    /// What the codes of a 4-bit bitsandbytes format stand for.
    pub fn table(self) -> [f32; 16] {
        match self {
            Self::Fp4 => std::array::from_fn(|code| FP4_TWELFTHS[code % 8] / if code < 8 { 12.0 } else { -12.0 }),
            _ => NF4,
        }
    }

    /// The memory that a matrix of `shape` takes.
    pub fn bytes(self, shape @ [rows, columns]: [usize; 2]) -> usize {
        rows * self.row_bytes(columns) + 4 * self.scales(shape)
    }

    pub(super) fn row_bytes(self, columns: usize) -> usize {
        columns / self.unit()[0] * self.unit()[1]
    }

    pub(super) fn scales(self, [rows, columns]: [usize; 2]) -> usize {
        match self {
            Self::Int8 => rows,
            Self::Nf4 | Self::Fp4 => (rows * columns).div_ceil(BLOCK),
            _ => 0,
        }
    }

    pub(super) fn ends_on_a_block(self, [rows, columns]: [usize; 2]) -> bool {
        !matches!(self, Self::Nf4 | Self::Fp4) || (rows * columns).is_multiple_of(BLOCK)
    }

    pub(super) fn check_columns(self, columns: usize) -> Result<()> {
        match self.unit() {
            [unit, _] if columns > 0 && columns.is_multiple_of(unit) => Ok(()),
            [unit, _] => Err(Error::input(format!("{self} needs rows of a multiple of {unit} values, not {columns}"))),
        }
    }
}

impl From<Precision> for Format {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::Bf16 => Self::Bf16,
            Precision::F16 => Self::F16,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["f32", "bf16", "f16", "int8", "nf4", "fp4", "Q8_0", "Q4_K", "Q6_K"][*self as usize])
    }
}
