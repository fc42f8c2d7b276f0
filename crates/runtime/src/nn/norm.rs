//! Layer and RMS normalisation over the last axis, always in f32.

use std::fmt;

use candle_core::{D, DType, Module, Tensor};
use candle_nn::{LayerNormConfig, VarBuilder};

use super::binding::site_of;
use super::function::{Function, apply, rows};
use crate::ops::{self, LayerNormBackward, NormSaved};
use crate::site::Site;
use crate::{Precision, Result};

/// Like `candle_nn::layer_norm`. `config` may be just the epsilon.
pub fn layer_norm(
    size: usize,
    config: impl Into<LayerNormConfig>,
    weights: VarBuilder,
) -> candle_core::Result<LayerNorm> {
    let site = site_of(&weights)?;
    #[expect(clippy::disallowed_methods, reason = "it only makes the weights")]
    let stock = candle_nn::layer_norm(size, config, weights)?;
    Ok(LayerNorm { site, stock })
}

/// Like `candle_nn::layer_norm_no_bias`.
pub fn layer_norm_no_bias(size: usize, eps: f64, weights: VarBuilder) -> candle_core::Result<LayerNorm> {
    layer_norm(size, LayerNormConfig { eps, remove_mean: true, affine: false }, weights)
}

/// Like `candle_nn::rms_norm`.
pub fn rms_norm(size: usize, eps: f64, weights: VarBuilder) -> candle_core::Result<RmsNorm> {
    layer_norm(size, LayerNormConfig { eps, remove_mean: false, affine: false }, weights).map(RmsNorm)
}

/// A drop-in for `candle_nn::LayerNorm` that has a gradient.
#[derive(Clone)]
pub struct LayerNorm {
    site: Site,
    /// Holds the weights and the settings.
    stock: candle_nn::LayerNorm,
}

/// A drop-in for `candle_nn::RmsNorm` that has a gradient.
#[derive(Clone, Debug)]
pub struct RmsNorm(LayerNorm);

impl fmt::Debug for LayerNorm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.stock.fmt(f)
    }
}

impl LayerNorm {
    /// The gain.
    pub fn weight(&self) -> &Tensor {
        self.stock.weight()
    }

    /// The offset.
    pub fn bias(&self) -> Option<&Tensor> {
        self.stock.bias()
    }

    /// The gain, and then any offset.
    pub(super) fn parameters(&self) -> impl Iterator<Item = &Tensor> {
        [self.weight()].into_iter().chain(self.bias())
    }

    /// `None` if the rows of `x` are too wide for the kernels.
    pub(super) fn function_for(&self, x: &Tensor) -> Result<Option<Normalise>> {
        let Self { site, stock } = self;
        let width = self.weight().elem_count();
        site.require_width(x, width)?;
        let function = Normalise { site: site.clone(), epsilon: stock.eps() as f32, centred: stock.remove_mean() };
        Ok(site.backend().fits_layer_norm(width).then_some(function))
    }

    fn by_candles_ops(&self, input: &Tensor) -> candle_core::Result<Tensor> {
        let mut x = input.to_dtype(DType::F32)?;
        if self.stock.remove_mean() {
            x = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
        }
        let deviation = (x.sqr()?.mean_keepdim(D::Minus1)? + self.stock.eps())?.sqrt()?;
        let mut y = x.broadcast_div(&deviation)?.broadcast_mul(&self.weight().to_dtype(DType::F32)?)?;
        if let Some(bias) = self.bias() {
            y = y.broadcast_add(&bias.to_dtype(DType::F32)?)?;
        }
        Ok(self.site.narrow("the output", &y, input.dtype())?)
    }
}

impl RmsNorm {
    /// The gain.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let Some(function) = self.function_for(x)? else { return self.by_candles_ops(x) };
        let inputs: Vec<&Tensor> = [x].into_iter().chain(self.parameters()).collect();
        Ok(apply(function, &inputs)?)
    }
}

impl AsRef<LayerNorm> for LayerNorm {
    fn as_ref(&self) -> &LayerNorm {
        self
    }
}

impl AsRef<LayerNorm> for RmsNorm {
    fn as_ref(&self) -> &LayerNorm {
        &self.0
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        self.0.forward(x)
    }
}

/// Of an input, a gain and perhaps an offset.
pub(super) struct Normalise {
    site: Site,
    epsilon: f32,
    centred: bool,
}

pub(super) struct SavedNorm {
    saved: NormSaved,
    weight: Tensor,
}

impl Normalise {
    pub(super) fn forward_to(&self, inputs: &[Tensor], output: Precision) -> Result<(Tensor, SavedNorm)> {
        let widen = |tensor: &Tensor| self.site.cast(tensor, Precision::F32);
        let weight = widen(&inputs[1])?;
        let (y, saved) = self.site.layer_norm(ops::LayerNorm {
            stream: &widen(&rows(&inputs[0])?)?,
            branch: None,
            branch_scale: None,
            weight: Some(&weight),
            bias: inputs.get(2).map(widen).transpose()?.as_ref(),
            epsilon: self.epsilon,
            centred: self.centred,
            output,
        })?;
        Ok((y.reshape(inputs[0].shape())?, SavedNorm { saved, weight }))
    }

    /// The input's gradient includes `bypass`, which reaches it without passing through the norm.
    pub(super) fn backward_beside(
        &self,
        SavedNorm { saved, weight }: &SavedNorm,
        grad: &Tensor,
        bypass: Option<&Tensor>,
    ) -> Result<Vec<Option<Tensor>>> {
        let widen = |tensor: &Tensor| self.site.cast(&rows(tensor)?, Precision::F32);
        let weight_sink = self.site.sink(weight)?;
        let bias_sink = self.site.sink(weight)?;
        let (x_grad, _) = self.site.layer_norm_backward(LayerNormBackward {
            gradient: &widen(grad)?,
            stream_gradient: bypass.map(widen).transpose()?.as_ref(),
            saved,
            weight,
            branch: Precision::F32,
            weight_sink: Some(&weight_sink),
            bias_sink: Some(&bias_sink),
            branch_bias_sink: None,
        })?;
        Ok(vec![Some(x_grad), Some(weight_sink.tensor), Some(bias_sink.tensor)])
    }
}

impl Function for Normalise {
    type Saved = SavedNorm;

    fn site(&self) -> &Site {
        &self.site
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<(Tensor, SavedNorm)> {
        self.forward_to(inputs, Precision::F32)
    }

    fn backward(&self, saved: &SavedNorm, _: &Tensor, grad: &Tensor, _: &[bool]) -> Result<Vec<Option<Tensor>>> {
        self.backward_beside(saved, grad, None)
    }
}
