//! The two products that meet GELU: fused with it if that kernel passes its probe, and otherwise beside it.

use candle_core::Tensor;
use sconce_kernels::ops::columns::Sink;
use sconce_kernels::ops::gelu::Gelu;
use sconce_kernels::ops::gelu_product::{Activated, GeluPass, GeluProduct};

use super::own_kernel::OwnKernel;
use crate::guard::Direction::{Backward, Forward};
use crate::probe::Job;
use crate::{Precision, Result, Site};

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
        let slope = self.linear_input_gradient(gradient, weight, producer.precision())?;
        producer.gelu_backward(&slope, hidden, form, bias)
    }

    fn fused_with_gelu(&self, product: GeluProduct, neighbour: &Site) -> Result<Option<Activated>> {
        if [self.precision(), neighbour.precision()] != [Precision::Bf16; 2] || !self.backend().fuses_gelu(product) {
            return Ok(None);
        }
        self.labelled(|backend| {
            let shape = product.shape()?;
            let result = |made: &Activated| if shape.backward { made.hidden.clone() } else { made.activated.clone() };
            let made = self.own_kernel(OwnKernel {
                names: ["a product fused with GELU", "separate kernels"],
                shape: &shape,
                precision: Precision::Bf16,
                direction: if shape.backward { Backward } else { Forward },
                k: shape.k,
                flops: shape.flops(),
                probe: &|symptom| Job::GeluProduct { shape: shape.to_probe(), symptom },
                launch: &|| backend.gelu_product(product).map(|made| (result(&made), made)),
                spot_check: &|(_, made), seed, flag, label| {
                    backend.spot_check_gelu_product((product, made), seed, flag, label)
                },
                out_of_range: &|| {
                    let [x, weight, third] = product.operands().map(|operand| self.largest(operand).map(f64::from));
                    Ok(match x? * weight? * shape.k as f64 + third? {
                        bound if !bound.is_finite() => Some("input"),
                        bound => (bound > 1e38).then_some("output"),
                    })
                },
            })?;
            Ok(made.map(|(_, made)| made))
        })
    }
}
