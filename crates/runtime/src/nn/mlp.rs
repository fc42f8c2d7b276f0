//! A transformer's feed-forward layers as one op.

use candle_core::{Module, Tensor};
use candle_nn::VarBuilder;

use super::function::{Function, rows, with_leading_axes};
use super::linear::{Linear, Operands, linear};
use super::norm::LayerNorm;
use super::residual::Branch;
use crate::ops::Gelu;
use crate::site::Site;
use crate::{Precision, Result};

/// An [`Mlp`] from `width` values to `hidden` and back. Its layers are `fc1` and `fc2`.
pub fn mlp(width: usize, hidden: usize, weights: VarBuilder) -> candle_core::Result<Mlp> {
    Ok(Mlp::new(linear(width, hidden, weights.pp("fc1"))?, linear(hidden, width, weights.pp("fc2"))?))
}

/// Two linear layers around the exact GELU.
///
/// It is faster than its parts: the hidden values stay in the runtime's type, and out of candle's graph.
#[derive(Clone, Debug)]
pub struct Mlp {
    fc1: Linear,
    fc2: Linear,
}

impl Mlp {
    /// From two layers with any names, each with a bias.
    pub fn new(fc1: Linear, fc2: Linear) -> Self {
        Self { fc1, fc2 }
    }

    /// `x + self(norm(x))` as one op, which is faster again. `norm` is a [`LayerNorm`] or an `RmsNorm`.
    pub fn forward_residual(&self, x: &Tensor, norm: &impl AsRef<LayerNorm>) -> candle_core::Result<Tensor> {
        Ok(self.branch(x)?.forward_residual(x, norm.as_ref())?)
    }

    fn branch(&self, x: &Tensor) -> Result<Branch<'_, FeedForward>> {
        let Self { fc1, fc2 } = self;
        fc1.check(x)?;
        fc2.check(&fc1.weight.t()?)?;
        let (Some(bias1), Some(bias2)) = (&fc1.bias, &fc2.bias) else {
            return Err(fc1.site.refuse("both layers of an `Mlp` need a bias"));
        };
        let function = FeedForward { fc1: fc1.site.clone(), fc2: fc2.site.clone() };
        Ok(Branch { function, entry: &fc1.site, parameters: vec![&fc1.weight, bias1, &fc2.weight, bias2] })
    }
}

impl Module for Mlp {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        Ok(self.branch(x)?.forward(x)?)
    }
}

struct FeedForward {
    fc1: Site,
    fc2: Site,
}

/// GELU's output is computed again in the backward pass.
struct Saved {
    first: Operands,
    hidden: Tensor,
    second_weight: Tensor,
}

impl Function for FeedForward {
    type Saved = Saved;

    fn site(&self) -> &Site {
        &self.fc2
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<(Tensor, Saved)> {
        let Self { fc1, fc2 } = self;
        let first = Operands::round(fc1, &inputs[0], &inputs[1])?;
        let bias = fc1.cast(&inputs[2], fc1.output_for(fc2.precision()))?;
        let (hidden, activated) = fc1.linear_gelu(&first.x, [&first.weight, &bias], Gelu::Erf, fc2)?;
        let second = Operands::round(fc2, &activated, &inputs[3])?;
        let y = fc2.linear(&second.x, &second.weight, Some(&inputs[4]), Precision::F32)?;
        Ok((with_leading_axes(&y, &inputs[0])?, Saved { first, hidden, second_weight: second.weight }))
    }

    fn backward(&self, saved: &Saved, _: &Tensor, grad: &Tensor, wanted: &[bool]) -> Result<Vec<Option<Tensor>>> {
        let Self { fc1, fc2 } = self;
        let Saved { first, hidden, second_weight } = saved;
        let grad = fc2.cast(&rows(grad)?, fc2.precision())?;
        let first_bias = first.bias_sink(fc1)?;
        let (hidden_grad, activated) =
            fc2.linear_gelu_backward(&grad, second_weight, (hidden, Gelu::Erf), (fc1, Some(&first_bias)))?;
        let second = Operands { x: activated, weight: second_weight.clone() };
        let mut grads = vec![None, None, Some(first_bias.tensor), None, Some(second.bias_gradient(fc2, &grad)?)];
        if wanted[0] {
            grads[0] = Some(fc1.linear_input_gradient(&hidden_grad, &first.weight, Precision::F32)?);
        }
        if wanted[1] {
            grads[1] = Some(first.weight_gradient(fc1, &hidden_grad)?);
        }
        if wanted[3] {
            grads[3] = Some(second.weight_gradient(fc2, &grad)?);
        }
        Ok(grads)
    }
}
