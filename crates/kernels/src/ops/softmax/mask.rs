//! Which keys a query of attention may see.

use candle_core::Tensor;

use crate::memory::Buffer;
use crate::{Backend, Result};

/// What is hidden from attention. A query that sees no key gives zeros.
#[derive(Clone, Debug, Default)]
pub struct Mask {
    /// Whether query `i` sees keys `0..=i` only.
    pub causal: bool,
    /// f32 `[sequences, keys]`, with 0 for a key that is padding.
    pub padding: Option<Tensor>,
}

/// A [`Mask`] that is known to fit its scores.
#[derive(Clone, Copy)]
pub(crate) struct Visibility<'a> {
    pub(crate) causal: bool,
    pub(crate) padding: Buffer<'a>,
    keys: usize,
}

impl Backend {
    pub(crate) fn visibility<'a>(&self, mask: &'a Mask, sequences: usize, keys: usize) -> Result<Visibility<'a>> {
        Ok(Visibility {
            causal: mask.causal,
            padding: self.optional_f32(mask.padding.as_ref(), sequences * keys)?,
            keys,
        })
    }
}

impl Visibility<'_> {
    #[inline(always)]
    pub(crate) fn hides(&self, sequence: usize, query: usize, key: usize) -> bool {
        (self.causal && key > query)
            || (self.padding.is_present() && self.padding.get(sequence * self.keys + key) == 0.0)
    }

    /// Sets a query's hidden `scores` to minus infinity, and returns whether any is left.
    #[inline(always)]
    pub(crate) fn apply(&self, sequence: usize, query: usize, scores: &mut [f32]) -> bool {
        if !self.causal && !self.padding.is_present() {
            return true;
        }
        let mut sees_some = false;
        for (key, score) in scores.iter_mut().enumerate() {
            if self.hides(sequence, query, key) {
                *score = f32::NEG_INFINITY;
            } else {
                sees_some = true;
            }
        }
        sees_some
    }

    /// Turns a query's `scores` into probabilities, and returns the log of their denominator.
    #[inline(always)]
    pub(crate) fn softmax(&self, sequence: usize, query: usize, scores: &mut [f32]) -> f32 {
        if self.apply(sequence, query, scores) {
            return crate::cpu::math::softmax(scores);
        }
        scores.fill(0.0);
        0.0
    }
}
