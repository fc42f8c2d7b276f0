//! The linear layer.

use std::fmt;

use candle_core::{Module, Tensor};
use candle_nn::VarBuilder;

use super::binding::site_of;
use super::function::{Function, apply, rows, with_leading_axes};
use crate::site::Site;
use crate::{Precision, Result, Runtime};

/// Like `candle_nn::linear`.
pub fn linear(inputs: usize, outputs: usize, weights: VarBuilder) -> candle_core::Result<Linear> {
    linear_b(inputs, outputs, true, weights)
}

/// Like `candle_nn::linear_no_bias`.
pub fn linear_no_bias(inputs: usize, outputs: usize, weights: VarBuilder) -> candle_core::Result<Linear> {
    linear_b(inputs, outputs, false, weights)
}

/// Like `candle_nn::linear_b`.
pub fn linear_b(inputs: usize, outputs: usize, bias: bool, weights: VarBuilder) -> candle_core::Result<Linear> {
    let site = site_of(&weights)?;
    let layer = candle_nn::linear_b(inputs, outputs, bias, weights)?;
    Ok(Linear { site, weight: layer.weight().clone(), bias: layer.bias().cloned() })
}

/// A drop-in for `candle_nn::Linear` whose three products go through the runtime, under candle's autograd.
///
/// Keep its weights and inputs in f32. It computes in the runtime's type, and returns its input's.
///
/// ```
/// use candle_core::{DType, Module, Tensor};
/// use candle_nn::{VarBuilder, VarMap};
/// use sconce_runtime::{Runtime, protect::Linear};
///
/// let runtime = Runtime::options().open()?;
/// let weights = VarBuilder::from_varmap(&VarMap::new(), DType::F32, runtime.device());
/// let head = Linear::load(&runtime, 8, 2, weights.pp("head"))?;
/// let loss = head.forward(&Tensor::ones((4, 8), DType::F32, runtime.device())?)?.sqr()?.mean_all()?;
/// assert!(loss.backward()?.get(head.weight()).is_some());
/// # Ok::<(), sconce_runtime::Error>(())
/// ```
#[derive(Clone)]
pub struct Linear {
    pub(super) site: Site,
    pub(super) weight: Tensor,
    pub(super) bias: Option<Tensor>,
}

impl Linear {
    /// The layer called `path`, from a `[outputs, inputs]` weight on the runtime's device.
    pub fn new(runtime: &Runtime, path: &str, weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { site: runtime.site(path), weight, bias }
    }

    /// Like `candle_nn::linear`. The layer's path is the prefix of `weights`.
    pub fn load(runtime: &Runtime, inputs: usize, outputs: usize, weights: VarBuilder) -> Result<Self> {
        let path = weights.prefix();
        let layer = candle_nn::linear(inputs, outputs, weights)?;
        Ok(Self::new(runtime, &path, layer.weight().clone(), layer.bias().cloned()))
    }

    /// Like `candle_nn::linear_no_bias`.
    pub fn load_no_bias(runtime: &Runtime, inputs: usize, outputs: usize, weights: VarBuilder) -> Result<Self> {
        let path = weights.prefix();
        Ok(Self::new(runtime, &path, candle_nn::linear_no_bias(inputs, outputs, weights)?.weight().clone(), None))
    }

    /// The weight.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// The weight, and then any bias.
    pub(super) fn parameters(&self) -> impl Iterator<Item = &Tensor> {
        [&self.weight].into_iter().chain(&self.bias)
    }

    /// Fails unless `x` and the parameters fit each other.
    pub(super) fn check(&self, x: &Tensor) -> Result<()> {
        let &[outputs, inputs] = self.weight.dims() else {
            return Err(self
                .site
                .refuse(format!("expected a weight of [outputs, inputs], not {:?}", self.weight.dims())));
        };
        if let Some(bias) = self.bias.as_ref().filter(|bias| bias.dims() != [outputs]) {
            return Err(self.site.refuse(format!("expected a bias of {outputs}, not {:?}", bias.dims())));
        }
        self.site.require_width(x, inputs)
    }
}

impl fmt::Debug for Linear {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { site, weight, bias } = self;
        f.debug_struct("Linear").field("path", &site.path()).field("weight", weight).field("bias", bias).finish()
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        self.check(x)?;
        if x.elem_count() == 0 && x.rank() > 1 {
            // No sample gives no row, as in candle.
            let shape = [&x.dims()[..x.rank() - 1], &[self.weight.dim(0)?]].concat();
            return Ok(self.site.zeros(shape, Precision::of(x)?)?);
        }
        let inputs: Vec<&Tensor> = [x].into_iter().chain(self.parameters()).collect();
        Ok(apply(Affine(self.site.clone()), &inputs)?)
    }
}

/// A product's operands in their module's type. They are rounded once, and serve both passes.
pub(super) struct Operands {
    pub(super) x: Tensor,
    pub(super) weight: Tensor,
}

impl Operands {
    pub(super) fn round(site: &Site, x: &Tensor, weight: &Tensor) -> Result<Self> {
        Ok(Self { x: site.cast(&rows(x)?, site.precision())?, weight: site.cast(weight, site.precision())? })
    }

    pub(super) fn weight_gradient(&self, site: &Site, grad: &Tensor) -> Result<Tensor> {
        let sink = site.sink(&self.weight)?;
        site.linear_weight_gradient(grad, &self.x, &sink)?;
        Ok(sink.tensor)
    }

    /// A place for the gradient of the bias.
    pub(super) fn bias_sink(&self, site: &Site) -> Result<crate::ops::Sink> {
        site.sink(&self.weight.narrow(1, 0, 1)?)
    }

    pub(super) fn bias_gradient(&self, site: &Site, grad: &Tensor) -> Result<Tensor> {
        let sink = self.bias_sink(site)?;
        site.column_sums(grad, &sink)?;
        Ok(sink.tensor)
    }
}

/// `x weightᵀ + bias`, of an input, a weight and perhaps a bias.
struct Affine(Site);

impl Function for Affine {
    type Saved = Operands;

    fn site(&self) -> &Site {
        &self.0
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<(Tensor, Operands)> {
        let operands = Operands::round(&self.0, &inputs[0], &inputs[1])?;
        let y = self.0.linear(&operands.x, &operands.weight, inputs.get(2), Precision::F32)?;
        Ok((with_leading_axes(&y, &inputs[0])?, operands))
    }

    fn backward(&self, operands: &Operands, _: &Tensor, grad: &Tensor, wanted: &[bool]) -> Result<Vec<Option<Tensor>>> {
        let site = &self.0;
        let grad = rows(grad)?;
        let rounded = site.cast(&grad, site.precision())?;
        let mut grads = vec![None; 3];
        if wanted[0] {
            grads[0] = Some(site.linear_input_gradient(&rounded, &operands.weight, Precision::F32)?);
        }
        if wanted[1] {
            grads[1] = Some(operands.weight_gradient(site, &rounded)?);
        }
        if wanted.get(2) == Some(&true) {
            grads[2] = Some(operands.bias_gradient(site, &grad)?);
        }
        Ok(grads)
    }
}
