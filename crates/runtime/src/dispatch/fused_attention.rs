//! The fused kernels of self-attention, as rungs.

use candle_core::Tensor;
use sconce_kernels::ops::attention::{Attended, AttentionShape, BiasSums};
use sconce_kernels::ops::softmax::Mask;

use super::attention::LARGEST_ATTENTION_INPUT;
use super::rung::{Call, Probe, Rung, SpotCheck};
use crate::fault::Symptom;
use crate::pass::Direction::{self, Backward, Forward};
use crate::probe::Job;
use crate::site::Site;
use crate::{Precision, Result};

pub(super) struct FusedForward<'a> {
    pub(super) site: &'a Site,
    pub(super) shape: AttentionShape,
    pub(super) qkv: &'a Tensor,
    pub(super) mask: &'a Mask,
}

pub(super) struct FusedBackward<'a> {
    pub(super) forward: FusedForward<'a>,
    pub(super) attended: &'a Attended,
    pub(super) gradient: &'a Tensor,
}

impl FusedForward<'_> {
    fn call_of(&self, direction: Direction, products: u64) -> Call {
        let shape = self.shape;
        Call::of_attention(
            shape.precision,
            direction,
            shape.tokens.max(shape.head_dim),
            products * shape.product_flops(),
        )
    }

    /// One short sequence with the same tail.
    fn shape_to_probe(&self) -> AttentionShape {
        let AttentionShape { tokens, heads, .. } = self.shape;
        // Past `longest` one set of kernels runs, and what they do with the tail repeats with `period`.
        let [longest, period] = if self.site.backend().gpu().is_some() { [321, 256] } else { [32, 64] };
        let tokens = if tokens > longest { longest + (tokens - longest) % period } else { tokens };
        AttentionShape { batch: 1, tokens, heads: heads.min(2), ..self.shape }
    }
}

impl Rung for FusedForward<'_> {
    type Output = Attended;

    fn call(&self) -> Call {
        self.call_of(Forward, 2)
    }

    fn probe(&self, symptom: Option<Symptom>) -> Probe {
        Job::Attention { shape: self.shape_to_probe(), backward: false, symptom, seed: 0 }.into()
    }

    fn describe(&self) -> String {
        self.shape.to_string()
    }

    fn launch(&self) -> Result<Attended> {
        self.site.backend().attention(self.qkv, self.shape, self.mask)
    }

    fn result<'a>(&'a self, attended: &'a Attended) -> &'a Tensor {
        &attended.output
    }

    fn spot_check(&self, attended: &Attended, check: SpotCheck) -> Result<()> {
        self.site.backend().spot_check_attention(attended, None, check.seed, check.flag, check.label)
    }

    fn what_is_out_of_range(&self) -> Result<Option<&'static str>> {
        Ok((self.site.largest(self.qkv)? > LARGEST_ATTENTION_INPUT).then_some("input"))
    }
}

impl Rung for FusedBackward<'_> {
    /// The gradient of `qkv`, and partial sums of its columns.
    type Output = (Tensor, BiasSums);

    fn call(&self) -> Call {
        self.forward.call_of(Backward, 5)
    }

    fn probe(&self, symptom: Option<Symptom>) -> Probe {
        Job::Attention { shape: self.forward.shape_to_probe(), backward: true, symptom, seed: 0 }.into()
    }

    fn describe(&self) -> String {
        self.forward.describe()
    }

    fn launch(&self) -> Result<Self::Output> {
        self.forward.site.backend().attention_backward(self.attended, self.gradient)
    }

    fn result<'a>(&'a self, (qkv_gradient, _): &'a Self::Output) -> &'a Tensor {
        qkv_gradient
    }

    fn spot_check(&self, (qkv_gradient, _): &Self::Output, check: SpotCheck) -> Result<()> {
        let gradients = Some([self.gradient, qkv_gradient]);
        self.forward.site.backend().spot_check_attention(self.attended, gradients, check.seed, check.flag, check.label)
    }

    fn what_is_out_of_range(&self) -> Result<Option<&'static str>> {
        let FusedForward { site, shape, qkv, .. } = self.forward;
        if site.largest(qkv)?.max(site.largest(self.gradient)?) > LARGEST_ATTENTION_INPUT {
            return Ok(Some("input"));
        }
        // Unlike an output, a gradient can outgrow its inputs in f16.
        Ok((shape.precision == Precision::F16).then_some("gradient"))
    }
}
