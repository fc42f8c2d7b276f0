//! A layer whose weight is divided by its largest singular value, as PyTorch's `spectral_norm` estimates it.

use candle_core::Tensor;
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

/// In two steps, because candle gives a whole sum to one block of a GPU.
fn total(matrix: &Tensor) -> Result<Tensor> {
    Ok(matrix.sum_keepdim(1)?.sum_keepdim(0)?)
}

pub(super) fn unit(row: &Tensor) -> Result<Tensor> {
    Ok(row.broadcast_div(&total(&row.sqr()?)?.sqrt()?.maximum(1e-12)?)?)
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
        let Some(stored) = self.vectors else { return Ok(Scaled { weight: (weight * self.factor)?, spectrum: None }) };
        let [mut left, mut right] = match earlier.and_then(|earlier| earlier.spectrum.as_ref()) {
            Some((vectors, _)) => vectors.clone(),
            None => stored.map(|vector| weights.get(vector, Precision::F32).clone()),
        };
        if iterate {
            right = unit(&exact.linear_input_gradient(&left, weight, Precision::F32)?)?;
        }
        let image = exact.linear(&right, weight, None, Precision::F32)?;
        if iterate {
            left = unit(&image)?;
        }
        let value = total(&(&left * image)?)?;
        Ok(Scaled { weight: weight.broadcast_div(&(&value / self.factor)?)?, spectrum: Some(([left, right], value)) })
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
        let gradient = match &scaled.spectrum {
            None => (sink.tensor * self.factor)?,
            Some(([left, right], value)) => {
                let along = left.t()?.broadcast_mul(&total(&(&sink.tensor * &scaled.weight)?)?)?;
                ((sink.tensor * self.factor)? - along.broadcast_mul(right)?)?.broadcast_div(value)?
            }
        };
        site.column_sums(&gradient.reshape((1, ()))?, &gradients.sink(self.layer.weight)?)
    }
}
