//! An op with its own backward pass, run under the guard and joined to candle's graph.

use std::cell::Cell;

use candle_core::{DType, Shape, Tensor};

use super::graph;
use crate::ops::Sink;
use crate::site::Site;
use crate::{Error, Precision, Result};

thread_local! {
    static KEEPS_GRAPH: Cell<bool> = const { Cell::new(true) };
}

/// Runs `work` with this thread's guarded layers keeping nothing for a backward pass, as `torch.no_grad` does.
pub fn no_grad<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            KEEPS_GRAPH.set(self.0);
        }
    }
    let _restore = Restore(KEEPS_GRAPH.replace(false));
    work()
}

/// Either pass may be run again, so neither may change anything.
pub(super) trait Function: Send + Sync + 'static {
    /// What the backward pass needs. It must not hold the output, which that pass is given.
    type Saved: Send + Sync + 'static;

    fn site(&self) -> &Site;

    /// The output, in memory of its own.
    fn forward(&self, inputs: &[Tensor]) -> Result<(Tensor, Self::Saved)>;

    /// A gradient with as many values as each input, for at least those that are `wanted`.
    fn backward(
        &self,
        saved: &Self::Saved,
        output: &Tensor,
        grad: &Tensor,
        wanted: &[bool],
    ) -> Result<Vec<Option<Tensor>>>;
}

/// The output of `function`, in the type of its first input.
pub(super) fn apply<F: Function>(function: F, inputs: &[&Tensor]) -> Result<Tensor> {
    let site = function.site().clone();
    for input in inputs {
        Precision::of(input).map_err(|error| error.within(site.path()))?;
        if input.elem_count() == 0 {
            return Err(Error::input(format!("{}: a tensor of shape {:?} is empty", site.path(), input.dims())));
        }
    }
    let detached: Vec<Tensor> = inputs.iter().map(|input| input.detach()).collect();
    let (output, saved) = site.runtime.guard().run(|| {
        let (output, saved) = function.forward(&detached)?;
        site.require_finite("the output", &output)?;
        Ok((output, saved))
    })?;
    let output = site.narrow("the output", &output, inputs[0].dtype())?;
    let wanted: Vec<bool> = inputs.iter().map(|input| input.track_op()).collect();
    if !KEEPS_GRAPH.get() || !wanted.contains(&true) {
        return Ok(output);
    }

    let forms: Vec<(Shape, DType)> = inputs.iter().map(|input| (input.shape().clone(), input.dtype())).collect();
    let backward = move |output: &Tensor, grad: &Tensor| {
        let mut grads = site.runtime.guard().run(|| {
            let grads = function.backward(&saved, output, grad, &wanted)?;
            grads.iter().flatten().try_for_each(|grad| site.require_finite("a gradient", grad))?;
            Ok(grads)
        })?;
        grads.truncate(forms.len());
        for ((grad, (shape, dtype)), wanted) in grads.iter_mut().zip(&forms).zip(&wanted) {
            *grad = match grad.take() {
                Some(grad) if *wanted => Some(site.narrow("a gradient", &grad, *dtype)?.reshape(shape)?),
                _ => None,
            };
        }
        Ok(grads)
    };
    graph::attach(inputs, output, Box::new(backward))
}

impl Site {
    /// Waits for the device, unless the guard around this layer checks its own result.
    fn require_finite(&self, what: &str, tensor: &Tensor) -> Result<()> {
        if self.runtime.0.passes.with(|pass| pass.checks_result) == Some(true) {
            return Ok(());
        }
        self.runtime.require_finite(&format!("{what} of {}", self.path()), tensor)
    }

    /// A place for the gradient of a parameter shaped `like` this, which an op must fill.
    pub(super) fn sink(&self, like: &Tensor) -> Result<Sink> {
        Ok(Sink { tensor: self.unfilled(like.shape(), Precision::F32)?, accumulate: false })
    }

    /// An error in what this layer was given.
    pub(super) fn refuse(&self, problem: impl std::fmt::Display) -> Error {
        Error::input(problem).within(self.path())
    }

    /// Fails unless the last axis of `x` has `width` values.
    pub(super) fn require_width(&self, x: &Tensor, width: usize) -> Result<()> {
        if x.dims().last() != Some(&width) {
            return Err(self.refuse(format!("expected {width} input features, not {:?}", x.dims())));
        }
        Ok(())
    }
}

/// `x` as a matrix with its last axis as the columns.
pub(super) fn rows(x: &Tensor) -> Result<Tensor> {
    Ok(x.reshape(((), x.dims().last().copied().unwrap_or(1)))?)
}

/// The matrix `rows` with the leading axes of `like`.
pub(super) fn with_leading_axes(rows: &Tensor, like: &Tensor) -> Result<Tensor> {
    let leading = &like.dims()[..like.rank() - 1];
    Ok(rows.reshape([leading, &[rows.dim(1)?]].concat())?)
}
