//! A pre-norm residual branch as one op. candle's autograd zero-fills and adds a tensor for every edge of its graph, and
//! this leaves it one edge of the four.

use candle_core::{Module, Tensor};

use super::function::{Function, apply, rows};
use super::norm::{LayerNorm, Normalise, SavedNorm};
use crate::ops::Arithmetic;
use crate::site::Site;
use crate::{Error, Result};

/// A function of an input and of parameters, which begins with the linear layer at `entry`.
pub(super) struct Branch<'a, F> {
    pub(super) function: F,
    pub(super) entry: &'a Site,
    pub(super) parameters: Vec<&'a Tensor>,
}

impl<F: Function> Branch<'_, F> {
    pub(super) fn forward(self, x: &Tensor) -> Result<Tensor> {
        apply(self.function, &[&[x], &self.parameters[..]].concat())
    }

    /// `x + self(norm(x))`.
    pub(super) fn forward_residual(self, x: &Tensor, norm: &LayerNorm) -> Result<Tensor> {
        let Some(normalise) = norm.function_for(x)? else { return Ok((self.forward(&norm.forward(x)?)? + x)?) };
        let of_norm: Vec<&Tensor> = [x].into_iter().chain(norm.parameters()).collect();
        let function =
            Residual { norm: normalise, norm_inputs: of_norm.len(), entry: self.entry.clone(), branch: self.function };
        apply(function, &[of_norm, self.parameters].concat())
    }
}

/// Of the norm's inputs, and then the branch's parameters.
struct Residual<F> {
    norm: Normalise,
    norm_inputs: usize,
    entry: Site,
    branch: F,
}

impl<F: Function> Function for Residual<F> {
    type Saved = (SavedNorm, F::Saved);

    fn site(&self) -> &Site {
        self.branch.site()
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<(Tensor, Self::Saved)> {
        let (of_norm, parameters) = inputs.split_at(self.norm_inputs);
        let (normed, saved_norm) = self.norm.forward_to(of_norm, self.entry.precision())?;
        let (y, saved) = self.branch.forward(&[&[normed], parameters].concat())?;
        let x = &inputs[0];
        if y.shape() != x.shape() {
            return Err(self.site().refuse(format!("cannot add its output {:?} to {:?}", y.dims(), x.dims())));
        }
        let sum = self.site().combine(&rows(x)?, Arithmetic::Add, &rows(&y)?)?;
        Ok((sum.reshape(x.shape())?, (saved_norm, saved)))
    }

    fn backward(
        &self,
        (saved_norm, saved): &Self::Saved,
        output: &Tensor,
        grad: &Tensor,
        wanted: &[bool],
    ) -> Result<Vec<Option<Tensor>>> {
        // No branch reads its output here.
        let mut of_branch =
            self.branch.backward(saved, output, grad, &[&[true], &wanted[self.norm_inputs..]].concat())?;
        let normed_grad = of_branch.remove(0).ok_or_else(|| Error::failed("a branch gave its input no gradient"))?;
        let mut grads = self.norm.backward_beside(saved_norm, &normed_grad, Some(grad))?;
        grads.truncate(self.norm_inputs);
        grads.extend(of_branch);
        Ok(grads)
    }
}
