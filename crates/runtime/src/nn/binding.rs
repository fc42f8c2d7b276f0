//! How a layer finds its runtime through candle's `VarBuilder`.
//!
//! A builder hides its backend, and only lets names through. So a bound one is asked for a name that no tensor has, and
//! answers by leaving its runtime in a slot of the asking thread.

use std::cell::Cell;

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use crate::site::Site;
use crate::{Error, Result, Runtime};

const QUESTION: &str = "\0sconce runtime";

thread_local! {
    static ANSWER: Cell<Option<Runtime>> = const { Cell::new(None) };
}

struct Bound<'a> {
    runtime: Runtime,
    weights: VarBuilder<'a>,
}

impl SimpleBackend for Bound<'_> {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        self.weights.get_with_hints_dtype(shape, name, init, dtype)?.to_device(device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        self.weights.get_unchecked_dtype(name, dtype)?.to_device(device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        if name.ends_with(QUESTION) {
            ANSWER.set(Some(self.runtime.clone()));
            return false;
        }
        self.weights.contains_tensor(name)
    }
}

/// A builder of the same weights, whose guarded layers compute on `runtime`. candle's own layers take it too.
pub fn bind<'a>(runtime: &Runtime, weights: VarBuilder<'a>) -> VarBuilder<'a> {
    let bound = Bound { runtime: runtime.clone(), weights: weights.root() };
    let root = VarBuilder::from_backend(Box::new(bound), weights.dtype(), runtime.device().clone());
    match weights.prefix() {
        prefix if prefix.is_empty() => root,
        prefix => root.pp(prefix),
    }
}

/// The module that `weights` is the builder of.
pub(super) fn site_of(weights: &VarBuilder) -> Result<Site> {
    weights.contains_tensor(QUESTION);
    let path = weights.prefix();
    let Some(runtime) = ANSWER.take() else {
        return Err(Error::input(format!("the `VarBuilder` of the layer `{path}` belongs to no runtime"))
            .advise("Take it from `nn::Variables::builder`, or pass it through `nn::bind`"));
    };
    Ok(runtime.site(if path.is_empty() { "model" } else { &path }))
}
