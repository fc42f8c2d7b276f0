use std::fmt;

use serde::{Deserialize, Serialize};

use super::Operands;
use crate::Precision;

/// Everything about a product that can decide which kernel a library picks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GemmShape {
    /// The two batch axes.
    pub batch: [usize; 2],
    /// Rows of the result.
    pub m: usize,
    /// Columns of the result.
    pub n: usize,
    /// The inner dimension.
    pub k: usize,
    /// Whether `a` and `b` are stored transposed.
    pub transposed: [bool; 2],
    /// Unused elements after each stored row of `a`, `b` and `c`, reduced to a small number with the same alignment.
    pub padding: [usize; 3],
    /// The type of `a` and `b`.
    pub input: Precision,
    /// The type of `c`.
    pub output: Precision,
    /// Whether a bias is added.
    pub bias: bool,
    /// Whether the product is added to `c`.
    pub accumulate: bool,
}

impl GemmShape {
    /// One dense product in one type.
    pub fn plain(m: usize, n: usize, k: usize, precision: Precision) -> Self {
        let (input, output) = (precision, precision);
        Self {
            batch: [1, 1],
            m,
            n,
            k,
            transposed: [false; 2],
            padding: [0; 3],
            input,
            output,
            bias: false,
            accumulate: false,
        }
    }

    /// Floating-point operations.
    pub fn flops(&self) -> u64 {
        [2, self.batch[0], self.batch[1], self.m, self.n, self.k].iter().map(|factor| *factor as u64).product()
    }
}

impl fmt::Display for GemmShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b] = self.transposed.map(|transposed| if transposed { 'T' } else { 'N' });
        write!(f, "{} {}x{}x{} {a}{b}", self.input, self.m, self.n, self.k)?;
        match self.batch[0] * self.batch[1] {
            1 => Ok(()),
            batch => write!(f, ", batch of {batch}"),
        }
    }
}

impl Operands<'_> {
    pub(crate) fn shape(&self) -> GemmShape {
        let [outer, inner, m, n] = self.c.dims;
        let padding = [self.a, self.b, self.c].map(|view| {
            match view.as_stored().strides[2].saturating_sub(view.as_stored().dims[3]) {
                0 => 0,
                padding => 8 + padding % 8,
            }
        });
        GemmShape {
            batch: [outer, inner],
            m,
            n,
            k: self.a.dims[3],
            transposed: [self.a.is_transposed(), self.b.is_transposed()],
            padding,
            input: self.precisions[0],
            output: self.precisions[1],
            bias: self.bias.is_present(),
            accumulate: self.accumulate,
        }
    }
}
