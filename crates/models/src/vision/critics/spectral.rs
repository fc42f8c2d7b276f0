//! A layer whose weight is divided by its largest singular value, as PyTorch's `spectral_norm` estimates it.

use candle_core::Tensor;
use sconce_runtime::ops::Arithmetic::{Divide, Maximum, Multiply, Subtract};
use sconce_runtime::ops::{Sink, Site};
use sconce_runtime::{Precision, Result};

use crate::vision::layers::{Linear, Scheme};
use sconce_runtime::parameters::{Gradients, Init, Layout, Parameter, Weights};

pub(super) struct SpectralLinear {
    pub(super) layer: Linear,
    /// The estimates of the left and right singular vectors, unless the weight is used as it is.
    vectors: Option<[Parameter; 2]>,
    /// A constant on the weight.
    factor: f64,
}

/// A layer's weight as one pass uses it.
pub(super) struct Scaled {
    pub(super) weight: Tensor,
    /// The two vectors as rows, and the singular value that they give.
    spectrum: Option<([Tensor; 2], Tensor)>,
}

/// The sum of the products of two matrices' values, as `[1]`.
fn inner_product(site: &Site, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let products = site.combine(a, Multiply, b)?;
    if products.device().is_cpu() {
        // In this order, stored runs resume to the same bits.
        return Ok(products.sum_keepdim(1)?.sum(0)?);
    }
    site.sum_rows(&site.sum_rows(&products)?.unsqueeze(1)?)
}

pub(super) fn unit(site: &Site, row: &Tensor) -> Result<Tensor> {
    let length = site.square_root(&inner_product(site, row, row)?)?;
    site.combine(row, Divide, &site.combine_with_number(&length, Maximum, 1e-12)?)
}

impl SpectralLinear {
    pub(super) fn new(
        site: Site,
        layout: &mut Layout,
        [inputs, outputs]: [usize; 2],
        normalised: bool,
        factor: f64,
    ) -> Self {
        let path = site.path().to_owned();
        layout.trainable = true;
        let layer = Linear::new(site, layout, inputs, outputs, Scheme::FanIn);
        layout.trainable = false;
        let vector = |(name, len)| layout.add(format!("{path}.{name}"), &[1, len], Init::Normal(1.0));
        let vectors = normalised.then(|| [("u", outputs), ("v", inputs)].map(vector));
        Self { layer, vectors, factor }
    }

    /// Scales the weight. With `iterate`, the vectors first take a step of the power method, from those of `earlier` or
    /// else from the stored ones. `exact` is a module that computes in f32.
    pub(super) fn scale(
        &self,
        weights: &Weights,
        exact: &Site,
        earlier: Option<&Scaled>,
        iterate: bool,
    ) -> Result<Scaled> {
        let weight = weights.get(self.layer.weight, Precision::F32);
        let Some(stored) = self.vectors else {
            return Ok(Scaled { weight: exact.combine_with_number(weight, Multiply, self.factor)?, spectrum: None });
        };
        let [mut left, mut right] = match earlier.and_then(|earlier| earlier.spectrum.as_ref()) {
            Some((vectors, _)) => vectors.clone(),
            None => stored.map(|vector| weights.get(vector, Precision::F32).clone()),
        };
        if iterate {
            right = unit(exact, &exact.linear_input_gradient(&left, weight, Precision::F32)?)?;
        }
        let image = exact.linear(&right, weight, None, Precision::F32)?;
        if iterate {
            left = unit(exact, &image)?;
        }
        let value = inner_product(exact, &left, &image)?;
        let divisor = exact.combine_with_number(&value, Multiply, 1.0 / self.factor)?;
        Ok(Scaled { weight: exact.combine(weight, Divide, &divisor)?, spectrum: Some(([left, right], value)) })
    }

    /// Stores the vectors of `scaled`, for the next step to go on from.
    pub(super) fn keep_vectors(&self, weights: &Weights, scaled: &Scaled) -> Result<()> {
        let (Some(stored), Some((vectors, _))) = (self.vectors, &scaled.spectrum) else { return Ok(()) };
        let keep = |(vector, stored)| weights.site().copy(vector, weights.get(stored, Precision::F32));
        vectors.iter().zip(stored).try_for_each(keep)
    }

    pub(super) fn forward(
        &self,
        weights: &Weights,
        scaled: &Scaled,
        x: &Tensor,
        consumer: Precision,
    ) -> Result<Tensor> {
        self.layer.site().linear(x, &scaled.weight, Some(weights.get(self.layer.bias, Precision::F32)), consumer)
    }

    /// The gradient of the weight before scaling. The singular value depends on it too, with the vectors held still.
    pub(super) fn weight_gradient(
        &self,
        gradients: &mut Gradients,
        scaled: &Scaled,
        grad: &Tensor,
        x: &Tensor,
    ) -> Result<()> {
        let site = self.layer.site();
        let sink = Sink { tensor: site.zeros(scaled.weight.shape(), Precision::F32)?, accumulate: false };
        site.linear_weight_gradient(grad, x, &sink)?;
        let mut gradient = site.combine_with_number(&sink.tensor, Multiply, self.factor)?;
        if let Some(([left, right], value)) = &scaled.spectrum {
            let along = site.combine(&left.t()?, Multiply, &inner_product(site, &sink.tensor, &scaled.weight)?)?;
            let across = site.combine(&gradient, Subtract, &site.combine(&along, Multiply, right)?)?;
            gradient = site.combine(&across, Divide, value)?;
        }
        site.column_sums(&gradient.reshape((1, ()))?, &gradients.sink(self.layer.weight)?)
    }
}
