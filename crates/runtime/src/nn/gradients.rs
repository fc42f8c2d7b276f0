//! A guarded backward pass, and the variables that it leaves without a gradient.

use candle_core::Tensor;
use candle_core::backprop::GradStore;

use super::Variables;
use crate::{Error, Guard, Result};

impl Guard<'_> {
    /// Computes `loss` and its gradients, again if need be, until both can be trusted. Take the optimiser's step after it.
    ///
    /// It fails if one of `variables` gets no gradient and is not [frozen](Variables::freeze). Those that are have none.
    pub fn backward(
        self,
        variables: &Variables,
        mut loss: impl FnMut() -> candle_core::Result<Tensor>,
    ) -> Result<(Tensor, GradStore)> {
        let runtime = self.runtime();
        self.checks_result().run(|| {
            let loss = loss()?;
            runtime.require_finite("the loss", &loss.detach().contiguous()?)?;
            let mut gradients = loss.backward()?;
            let mut missing = Vec::new();
            for (name, variable) in variables.named() {
                if variables.is_frozen(&name) {
                    gradients.remove(&variable);
                } else if let Some(gradient) = gradients.get(&variable) {
                    runtime.require_finite(&format!("the gradient of {name}"), &gradient.contiguous()?)?;
                } else {
                    missing.push(name);
                }
            }
            require_none_missing(&missing)?;
            Ok((loss.detach(), gradients))
        })
    }
}

/// Fails if there are `names` of trainable variables that got no gradient.
pub fn require_none_missing(names: &[String]) -> Result<()> {
    const SHOWN: usize = 8;
    if names.is_empty() {
        return Ok(());
    }
    let mut listed = names[..names.len().min(SHOWN)].join(", ");
    if names.len() > SHOWN {
        listed += &format!(" and {} more", names.len() - SHOWN);
    }
    Err(Error::input(format!("the loss gives no gradient to {listed}")).advise(
        "candle's `LayerNorm`, `RmsNorm`, `softmax_last_dim`, `rope` and `sdpa` cut the gradient of all that comes before \
         them, as does `detach`. Use those of `sconce::nn`, and `rope_slow`. If a variable is not meant to be trained, \
         such as a running mean, declare that with `Variables::freeze`",
    ))
}
