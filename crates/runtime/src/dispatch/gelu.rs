//! The two products that meet GELU: fused with it if that kernel passes its probe, and otherwise beside it.

use candle_core::Tensor;
use sconce_kernels::ops::columns::Sink;
use sconce_kernels::ops::gelu::Gelu;
use sconce_kernels::ops::gelu_product::{Activated, GeluPass, GeluProduct, GeluProductShape};
use sconce_kernels::ops::gemm::Gemm;

use super::rung::{Call, Probe, Rung, SpotCheck};
use crate::fault::Symptom;
use crate::pass::Direction::{Backward, Forward};
use crate::probe::Job;
use crate::site::Site;
use crate::{Precision, Result};

impl Site {
    /// [`Self::linear`] and its GELU, both for the module `reader`.
    pub fn linear_gelu(
        &self,
        x: &Tensor,
        [weight, bias]: [&Tensor; 2],
        form: Gelu,
        reader: &Site,
    ) -> Result<(Tensor, Tensor)> {
        let product = GeluProduct { x, weight, form, pass: GeluPass::Forward { bias } };
        if let Some(Activated { hidden, activated, .. }) = self.fused_with_gelu(product, reader)? {
            return self.labelled(|_| self.observe(&hidden)).map(|()| (hidden, activated));
        }
        let hidden = self.linear(x, weight, Some(bias), reader.precision())?;
        reader.gelu(&hidden, form, reader.precision()).map(|activated| (hidden, activated))
    }

    /// [`Self::linear_input_gradient`], and then [`Self::gelu_backward`] for the module `producer` that made `hidden`.
    pub fn linear_gelu_backward(
        &self,
        gradient: &Tensor,
        weight: &Tensor,
        (hidden, form): (&Tensor, Gelu),
        (producer, bias): (&Site, Option<&Sink>),
    ) -> Result<(Tensor, Tensor)> {
        let product = GeluProduct { x: gradient, weight, form, pass: GeluPass::Backward { hidden } };
        if let Some(made) = self.fused_with_gelu(product, producer)? {
            bias.map_or(Ok(()), |bias| producer.labelled(|backend| backend.gelu_bias_gradient(&made, bias)))?;
            return Ok((made.hidden, made.activated));
        }
        let activated_gradient = self.linear_input_gradient(gradient, weight, producer.precision())?;
        producer.gelu_backward(&activated_gradient, hidden, form, bias)
    }

    fn fused_with_gelu(&self, product: GeluProduct, neighbour: &Site) -> Result<Option<Activated>> {
        if [self.precision(), neighbour.precision()] != [Precision::Bf16; 2] || !self.backend().fuses_gelu(product) {
            return Ok(None);
        }
        self.labelled(|_| {
            let rung = FusedGelu { site: self, product, shape: product.shape()? };
            self.attempt_or_report(rung, ["a product fused with GELU", "separate kernels"])
        })
    }
}

struct FusedGelu<'a> {
    site: &'a Site,
    product: GeluProduct<'a>,
    shape: GeluProductShape,
}

impl Rung for FusedGelu<'_> {
    type Output = Activated;

    fn call(&self) -> Call {
        let direction = if self.shape.backward { Backward } else { Forward };
        Call::fused(Precision::Bf16, direction, self.shape.k, self.shape.flops())
    }

    fn probe(&self, symptom: Option<Symptom>) -> Probe {
        Job::GeluProduct { shape: self.shape.to_probe(), symptom }.into()
    }

    fn describe(&self) -> String {
        self.shape.to_string()
    }

    fn launch(&self) -> Result<Activated> {
        self.site.backend().gelu_product(self.product)
    }

    fn result<'a>(&'a self, output: &'a Activated) -> &'a Tensor {
        if self.shape.backward { &output.hidden } else { &output.activated }
    }

    fn product<'a>(&'a self, output: &'a Activated) -> &'a Tensor {
        &output.hidden
    }

    fn spot_check(&self, output: &Activated, check: SpotCheck) -> Result<()> {
        let backend = self.site.backend();
        match self.product.pass {
            _ if !self.site.takes_checksums() => {}
            GeluPass::Forward { bias } => {
                let weight = self.product.weight.t()?;
                let gemm = Gemm { bias: Some(bias), ..Gemm::new(self.product.x, &weight, &output.hidden) };
                backend.checksum_gemm(gemm, backend.checksum_addend(gemm)?.as_ref(), 0.0, check.flag, check.label)?;
            }
            GeluPass::Backward { .. } => {
                backend.repeat_gelu_product((self.product, output), check.flag, check.label)?
            }
        }
        backend.spot_check_gelu_product((self.product, output), check.seed, check.flag, check.label)
    }

    fn what_is_out_of_range(&self) -> Result<Option<&'static str>> {
        self.site.out_of_range_in_fused_product(self.product.operands(), self.shape.k)
    }
}
