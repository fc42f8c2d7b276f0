//! A 3 by 3 convolution behind ReLU: one kernel if that passes its probe, and otherwise an unfold and a product.

use candle_core::Tensor;
use sconce_kernels::ops::conv3x3::{Conv3x3, Conv3x3Shape, ConvPass};
use sconce_kernels::ops::windows::{Fold, Window};

use super::rung::{Call, Probe, Rung, SpotCheck};
use crate::fault::Symptom;
use crate::pass::Direction::{Backward, Forward};
use crate::probe::Job;
use crate::site::Site;
use crate::{Precision, Result};

impl Site {
    /// Whether [`Self::rectified_conv3x3`] unfolds its input on a healthy machine, for so many input and output `channels`.
    pub fn unfolds_conv3x3(&self, channels: [usize; 2]) -> bool {
        !self.backend().has_conv3x3(self.precision(), channels)
    }

    /// `conv(relu(x), weight) + bias` on images of the size `grid`, to be read by a module that computes in `consumer`.
    pub fn rectified_conv3x3(
        &self,
        x: &Tensor,
        grid: [usize; 2],
        [weight, bias]: [&Tensor; 2],
        consumer: Precision,
    ) -> Result<Tensor> {
        if let Some(y) = self.fused_conv3x3(Conv3x3 { x, grid, weight, pass: ConvPass::Forward { bias } }, consumer)? {
            self.labelled(|_| self.observe(&y))?;
            return Ok(y);
        }
        let unfolded = self.unfold(x, Window::square(grid, 3), true, self.precision())?;
        self.linear(&unfolded, weight, Some(bias), consumer)
    }

    /// The gradient of `input` in [`Self::rectified_conv3x3`], for a producer that computes in `producer`.
    pub fn rectified_conv3x3_backward(
        &self,
        gradient: &Tensor,
        grid: [usize; 2],
        [weight, input]: [&Tensor; 2],
        producer: Precision,
    ) -> Result<Tensor> {
        let convolution = Conv3x3 { x: gradient, grid, weight, pass: ConvPass::Backward { input } };
        if let Some(result) = self.fused_conv3x3(convolution, producer)? {
            return Ok(result);
        }
        self.fold(Fold {
            gradient: &self.linear_input_gradient(gradient, weight, producer)?,
            window: Window::square(grid, 3),
            rectified: Some(input),
            added: None,
            output: producer,
        })
    }

    fn fused_conv3x3(&self, convolution: Conv3x3, neighbour: Precision) -> Result<Option<Tensor>> {
        if self.output_for(neighbour) != Precision::Bf16 || !self.backend().fuses_conv3x3(convolution) {
            return Ok(None);
        }
        self.labelled(|_| {
            let rung = FusedConvolution { site: self, convolution, shape: convolution.shape()? };
            self.attempt_or_report(rung, ["a direct convolution", "an unfold and a product"])
        })
    }
}

struct FusedConvolution<'a> {
    site: &'a Site,
    convolution: Conv3x3<'a>,
    shape: Conv3x3Shape,
}

impl Rung for FusedConvolution<'_> {
    type Output = Tensor;

    fn call(&self) -> Call {
        let direction = if self.shape.backward { Backward } else { Forward };
        Call::fused(Precision::Bf16, direction, self.shape.terms(), self.shape.flops())
    }

    fn probe(&self, symptom: Option<Symptom>) -> Probe {
        Job::Conv3x3 { shape: self.shape.to_probe(), symptom }.into()
    }

    fn describe(&self) -> String {
        self.shape.to_string()
    }

    fn launch(&self) -> Result<Tensor> {
        self.site.backend().conv3x3(self.convolution)
    }

    fn result<'a>(&'a self, output: &'a Tensor) -> &'a Tensor {
        output
    }

    fn spot_check(&self, output: &Tensor, check: SpotCheck) -> Result<()> {
        let backend = self.site.backend();
        if self.site.takes_checksums() {
            backend.repeat_conv3x3(self.convolution, output, check.flag, check.label)?;
        }
        backend.spot_check_conv3x3(self.convolution, output, check.seed, check.flag, check.label)
    }

    fn what_is_out_of_range(&self) -> Result<Option<&'static str>> {
        self.site.out_of_range_in_fused_product(self.convolution.operands(), self.shape.terms())
    }
}
