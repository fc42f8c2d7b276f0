//! Convolutions, as the product of an image's windows with the weights.

use std::fmt;

use candle_core::{Module, Tensor};
use candle_nn::{Conv1dConfig, Conv2dConfig, VarBuilder};

use super::binding::site_of;
use super::function::{Function, apply};
use super::linear::Linear;
use super::ops::Ops;
use crate::ops::{Axis, Convolution};
use crate::site::Site;
use crate::{Precision, Result};

/// As many samples go at once as keep their windows, and their outputs, under this many elements.
const MAX_ELEMENTS: usize = 1 << 28;

/// Like `candle_nn::conv1d`.
pub fn conv1d(
    inputs: usize,
    outputs: usize,
    kernel: usize,
    config: Conv1dConfig,
    weights: VarBuilder,
) -> candle_core::Result<Conv1d> {
    let site = checked_site(&weights, inputs, outputs, config.groups)?;
    Ok(Conv1d { site, stock: candle_nn::conv1d(inputs, outputs, kernel, config, weights)? })
}

/// Like `candle_nn::conv1d_no_bias`.
pub fn conv1d_no_bias(
    inputs: usize,
    outputs: usize,
    kernel: usize,
    config: Conv1dConfig,
    weights: VarBuilder,
) -> candle_core::Result<Conv1d> {
    let site = checked_site(&weights, inputs, outputs, config.groups)?;
    Ok(Conv1d { site, stock: candle_nn::conv1d_no_bias(inputs, outputs, kernel, config, weights)? })
}

/// Like `candle_nn::conv2d`.
pub fn conv2d(
    inputs: usize,
    outputs: usize,
    kernel: usize,
    config: Conv2dConfig,
    weights: VarBuilder,
) -> candle_core::Result<Conv2d> {
    let site = checked_site(&weights, inputs, outputs, config.groups)?;
    Ok(Conv2d { site, stock: candle_nn::conv2d(inputs, outputs, kernel, config, weights)? })
}

/// Like `candle_nn::conv2d_no_bias`.
pub fn conv2d_no_bias(
    inputs: usize,
    outputs: usize,
    kernel: usize,
    config: Conv2dConfig,
    weights: VarBuilder,
) -> candle_core::Result<Conv2d> {
    let site = checked_site(&weights, inputs, outputs, config.groups)?;
    Ok(Conv2d { site, stock: candle_nn::conv2d_no_bias(inputs, outputs, kernel, config, weights)? })
}

fn checked_site(weights: &VarBuilder, inputs: usize, outputs: usize, groups: usize) -> Result<Site> {
    let site = site_of(weights)?;
    if groups == 0 || !inputs.is_multiple_of(groups) || !outputs.is_multiple_of(groups) {
        return Err(site.refuse(format!("{inputs} inputs and {outputs} outputs do not divide into {groups} groups")));
    }
    Ok(site)
}

/// A drop-in for `candle_nn::Conv1d`, over `[batch, channels, length]`.
#[derive(Clone)]
pub struct Conv1d {
    site: Site,
    /// Holds the weights and the settings.
    stock: candle_nn::Conv1d,
}

/// A drop-in for `candle_nn::Conv2d`, over `[batch, channels, height, width]`.
#[derive(Clone)]
pub struct Conv2d {
    site: Site,
    stock: candle_nn::Conv2d,
}

impl fmt::Debug for Conv1d {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.stock.fmt(f)
    }
}

impl fmt::Debug for Conv2d {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.stock.fmt(f)
    }
}

impl Conv1d {
    /// `[outputs, inputs / groups, kernel]`.
    pub fn weight(&self) -> &Tensor {
        self.stock.weight()
    }

    /// The bias.
    pub fn bias(&self) -> Option<&Tensor> {
        self.stock.bias()
    }

    /// The padding, stride, dilation and groups.
    pub fn config(&self) -> &Conv1dConfig {
        self.stock.config()
    }
}

impl Conv2d {
    /// `[outputs, inputs / groups, kernel, kernel]`.
    pub fn weight(&self) -> &Tensor {
        self.stock.weight()
    }

    /// The bias.
    pub fn bias(&self) -> Option<&Tensor> {
        self.stock.bias()
    }

    /// The padding, stride, dilation and groups.
    pub fn config(&self) -> &Conv2dConfig {
        self.stock.config()
    }
}

impl Module for Conv1d {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let Conv1dConfig { padding, stride, dilation, groups, .. } = *self.config();
        Ok(Filters { site: &self.site, weight: self.weight(), bias: self.bias(), padding, stride, dilation, groups }
            .convolve(x)?)
    }
}

impl Module for Conv2d {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        let Conv2dConfig { padding, stride, dilation, groups, .. } = *self.config();
        Ok(Filters { site: &self.site, weight: self.weight(), bias: self.bias(), padding, stride, dilation, groups }
            .convolve(x)?)
    }
}

/// A convolution of either rank.
struct Filters<'a> {
    site: &'a Site,
    weight: &'a Tensor,
    bias: Option<&'a Tensor>,
    padding: usize,
    stride: usize,
    dilation: usize,
    groups: usize,
}

impl Filters<'_> {
    fn convolve(&self, x: &Tensor) -> Result<Tensor> {
        let outputs = self.weight.dim(0)?;
        let channels = self.weight.dim(1)? * self.groups;
        let sides = self.weight.rank() - 2;
        if x.rank() != self.weight.rank() || x.dims()[1] != channels || x.dims()[0] == 0 {
            let wanted = if sides == 1 { "length" } else { "height, width" };
            return Err(self.site.refuse(format!("expected [batch, {channels}, {wanted}], not {:?}", x.dims())));
        }
        let mut axes = [Axis::FLAT; 2];
        for (index, axis) in axes[2 - sides..].iter_mut().enumerate() {
            let (input, kernel) = (x.dims()[2 + index], self.weight.dims()[2 + index]);
            *axis = Axis::new(input, kernel, self.stride, self.padding, self.dilation)
                .map_err(|error| error.within(self.site.path()))?;
        }
        let convolution = Convolution { channels, axes };

        let batch = x.dims()[0];
        let at_once = (MAX_ELEMENTS / (convolution.windows() * convolution.window_len().max(outputs))).max(1);
        let mut parts = Vec::new();
        for first in (0..batch).step_by(at_once) {
            let count = at_once.min(batch - first);
            let windows = apply(Unfold { site: self.site.clone(), convolution }, &[&x.narrow(0, first, count)?])?;
            parts.push(self.multiply(&windows)?.reshape((count, (), outputs))?.t()?.contiguous()?);
        }
        let mut shape = vec![batch, outputs];
        shape.extend(axes[2 - sides..].iter().map(Axis::output));
        Ok(Tensor::cat(&parts, 0)?.reshape(shape)?)
    }

    /// A row of outputs for each row of `windows`.
    fn multiply(&self, windows: &Tensor) -> Result<Tensor> {
        let weight = self.weight.flatten_from(1)?;
        if self.groups == 1 {
            return Ok(Linear { site: self.site.clone(), weight, bias: self.bias.cloned() }.forward(windows)?);
        }
        let (rows, taps) = (windows.dim(0)?, weight.dim(1)?);
        let by_group = windows.reshape((rows, self.groups, taps))?.transpose(0, 1)?;
        let products = Ops(self.site.clone()).matmul(&by_group, &weight.reshape((self.groups, (), taps))?.t()?)?;
        let y = products.transpose(0, 1)?.reshape((rows, ()))?;
        match self.bias {
            Some(bias) => Ok(y.broadcast_add(&bias.to_dtype(y.dtype())?)?),
            None => Ok(y),
        }
    }
}

struct Unfold {
    site: Site,
    convolution: Convolution,
}

impl Function for Unfold {
    type Saved = ();

    fn site(&self) -> &Site {
        &self.site
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<(Tensor, ())> {
        Ok((self.site.im2col(&inputs[0].contiguous()?, self.convolution, Precision::F32)?, ()))
    }

    fn backward(&self, (): &(), _: &Tensor, grad: &Tensor, _: &[bool]) -> Result<Vec<Option<Tensor>>> {
        Ok(vec![Some(self.site.col2im(&grad.contiguous()?, self.convolution)?)])
    }
}
