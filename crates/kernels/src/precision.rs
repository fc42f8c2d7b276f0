//! The floating-point types that Sconce computes in.

use std::fmt;
use std::str::FromStr;

use candle_core::{DType, Tensor};
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A type that matrix products take their operands in. They always accumulate in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// IEEE single precision, never TF32.
    F32,
    /// bfloat16: the range of f32 with 8 significant bits.
    Bf16,
    /// IEEE half precision: 11 significant bits, and no value above 65,504.
    F16,
}

/// The largest relative error of an operand in TF32, which may be cut off and not rounded.
pub(crate) const TF32_ERROR: f64 = 1.0 / 1024.0;

impl Precision {
    /// The same type in candle's terms.
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
        }
    }

    /// The type of `tensor`, or an error if it is none of these.
    #[doc(hidden)]
    pub fn of(tensor: &Tensor) -> Result<Self> {
        match tensor.dtype() {
            DType::F32 => Ok(Self::F32),
            DType::BF16 => Ok(Self::Bf16),
            DType::F16 => Ok(Self::F16),
            other => Err(Error::input(format!("expected an f32, bf16 or f16 tensor, not {}", other.as_str()))),
        }
    }

    /// The largest relative error of rounding a normal number to this type.
    pub(crate) fn roundoff(self) -> f64 {
        0.5f64.powi(match self {
            Self::F32 => 24,
            Self::Bf16 => 8,
            Self::F16 => 11,
        })
    }

    /// An absolute error that underflow in this type stays below.
    pub(crate) fn underflow(self) -> f64 {
        if self == Self::F16 { 0.5f64.powi(24) } else { 1e-30 }
    }

    pub(crate) fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::Bf16 => bf16::from_f32(value).to_f32(),
            Self::F16 => f16::from_f32(value).to_f32(),
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.dtype().as_str())
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = [Self::F32, Self::Bf16, Self::F16].into_iter().find(|known| known.dtype().as_str() == text);
        known.ok_or_else(|| Error::input(format!("unknown dtype `{text}`: use f32, bf16 or f16")))
    }
}
