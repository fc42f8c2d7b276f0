use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::blocks::IQ4_LEVELS;
use crate::{Error, Precision, Result};

/// Values that share a scale in bitsandbytes' 4-bit formats. Blocks run on from one row into the next.
pub(super) const BLOCK: usize = 64;
/// Values of a row that share a scale in FP8.
pub(super) const FP8_BLOCK: usize = 128;

/// Quantiles of the normal distribution, from the QLoRA paper.
#[rustfmt::skip]
const NF4: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];
const FP4_TWELFTHS: [f32; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];

/// How a matrix stores its values. `matrix.cuh` has the same numbers for those that a GPU keeps as they are.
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
    /// E4M3 floats, times a scale for every 128 values of a row.
    Fp8,
    /// ggml's Q4_0. `blocks.rs` describes it and all that follow.
    Q4_0,
    /// ggml's Q4_1.
    Q4_1,
    /// ggml's Q5_0.
    Q5_0,
    /// ggml's Q5_1.
    Q5_1,
    /// ggml's Q8_0.
    Q8,
    /// ggml's Q2_K.
    Q2K,
    /// ggml's Q3_K.
    Q3K,
    /// ggml's Q4_K.
    Q4K,
    /// ggml's Q5_K.
    Q5K,
    /// ggml's Q6_K.
    Q6K,
    /// ggml's IQ4_NL.
    Iq4Nl,
    /// ggml's IQ4_XS.
    Iq4Xs,
    /// AWQ and GPTQ: four bits, with a scale and a zero point for every 32 values.
    Int4By32,
    /// The same for every 128 values.
    Int4By128,
    /// GPTQ: eight bits, with a scale and a zero point for every 32 values.
    Int8By32,
}

#[test]
fn numbers_are_cudas() {
    let names = ["F32", "BF16", "F16", "INT8", "NF4", "FP4"];
    let kept = Format::ALL.into_iter().filter(|format| !format.is_repacked());
    let numbers: Vec<_> = kept.map(|format| format!("{} == {}", names[format as usize], format.layout())).collect();
    let line = format!("static_assert({});", numbers.join(" && "));
    crate::gpu::twin::assert_stated(&line, "matrix.cuh", include_str!("matrix.cuh"));
}

impl Format {
    #[rustfmt::skip]
    pub(crate) const ALL: [Self; 22] = [
        Self::F32, Self::Bf16, Self::F16, Self::Int8, Self::Nf4, Self::Fp4, Self::Fp8, Self::Q4_0, Self::Q4_1, Self::Q5_0,
        Self::Q5_1, Self::Q8, Self::Q2K, Self::Q3K, Self::Q4K, Self::Q5K, Self::Q6K, Self::Iq4Nl, Self::Iq4Xs,
        Self::Int4By32, Self::Int4By128, Self::Int8By32,
    ];

    /// What the length of a row must be a multiple of, and the bytes of that many values.
    pub(crate) fn unit(self) -> [usize; 2] {
        match (self, self.blocks()) {
            (_, Some(blocks)) => [blocks.len, blocks.bytes],
            (Self::F32, _) => [1, 4],
            (Self::Bf16 | Self::F16, _) => [1, 2],
            (Self::Nf4 | Self::Fp4, _) => [32, 16],
            (Self::Fp8, _) => [32, 32],
            _ => [1, 1],
        }
    }

    /// Whether a GPU keeps it in another order than the host.
    pub fn is_repacked(self) -> bool {
        self.record().is_some()
    }

    /// The type of its values, unless it is quantised.
    pub fn precision(self) -> Option<Precision> {
        [Precision::F32, Precision::Bf16, Precision::F16].into_iter().find(|precision| self == (*precision).into())
    }

    /// What the codes stand for, in a format that looks them up.
    pub fn table(self) -> [f32; 16] {
        match self {
            Self::Fp4 => std::array::from_fn(|code| FP4_TWELFTHS[code % 8] / if code < 8 { 12.0 } else { -12.0 }),
            Self::Iq4Nl | Self::Iq4Xs => IQ4_LEVELS.map(f32::from),
            _ => NF4,
        }
    }

    /// The memory that a matrix of `shape` takes on the host.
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
            Self::Fp8 => rows * columns.div_ceil(FP8_BLOCK),
            _ => 0,
        }
    }

    pub(super) fn ends_on_a_block(self, [rows, columns]: [usize; 2]) -> bool {
        !matches!(self, Self::Nf4 | Self::Fp4) || (rows * columns).is_multiple_of(BLOCK)
    }

    /// Fails unless it can have rows of this length.
    pub fn check_columns(self, columns: usize) -> Result<()> {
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

impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|format| format.to_string().eq_ignore_ascii_case(text)).ok_or_else(|| {
            let known = Self::ALL.map(|format| format.to_string()).join(", ");
            Error::input(format!("unknown format {text:?}: use one of {known}"))
        })
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        #[rustfmt::skip]
        const NAMES: [&str; Format::ALL.len()] = [
            "f32", "bf16", "f16", "int8", "nf4", "fp4", "fp8", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K",
            "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "int4-g32", "int4-g128", "int8-g32",
        ];
        f.pad(NAMES[*self as usize])
    }
}
