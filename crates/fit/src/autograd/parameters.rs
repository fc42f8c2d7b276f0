//! A model's variables, mirrored in the flat buffers that the optimiser and the ranks work on.

use std::collections::HashMap;
use std::path::Path;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use sconce_runtime::nn::{Variables, require_none_missing};
use sconce_runtime::parameters::{Gradients, Init, Layout, Parameter, Weights};
use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, Precision, Result};

use crate::NetworkState;
use crate::checkpoint::{Named, OPTIMIZER, WEIGHTS};

pub(super) struct Parameters {
    pub(super) weights: Weights,
    variables: HashMap<String, Var>,
    trained: Vec<(String, Parameter)>,
}

/// Values for all variables, laid out like [`Parameters::weights`] on any device.
pub(super) struct Values {
    pub(super) trained: Tensor,
    /// Without them, the frozen variables stay as they are.
    pub(super) frozen: Option<Tensor>,
}

impl Parameters {
    pub(super) fn new(variables: &Variables) -> Result<Self> {
        let runtime = variables.runtime();
        let named = variables.named();
        let mut layout = Layout::default();
        let mut trained = Vec::new();
        for (name, variable) in &named {
            layout.trainable = !variables.is_frozen(name);
            if !variable.device().same_device(runtime.device()) {
                return Err(Error::input(format!("the variable {name} is not on the runtime's device")));
            }
            if variable.dtype() != DType::F32 && (layout.trainable || Precision::of(variable).is_err()) {
                let error = Error::input(format!("the variable {name} is {}", variable.dtype().as_str()));
                return Err(error.advise("Keep variables in f32: the layers round them to the runtime's type"));
            }
            let parameter = layout.add(name.clone(), variable.dims(), Init::Constant(0.0));
            if layout.trainable {
                trained.push((name.clone(), parameter));
            }
        }
        if trained.is_empty() {
            return Err(
                Error::input("there is no variable to train").advise("Build the model from `Variables::builder`")
            );
        }
        let variables: HashMap<_, _> = named.into_iter().collect();
        let present = |spec: &sconce_runtime::parameters::Spec| Ok(variables[&spec.name].as_detached_tensor());
        let weights = Weights::without_copies(runtime.unlisted_site("weights"), layout, present)?;
        Ok(Self { weights, variables, trained })
    }

    /// Adds the gradients of one micro-batch.
    pub(super) fn accumulate(&self, found: &GradStore, gradients: &mut Gradients) -> Result<()> {
        for (name, parameter) in &self.trained {
            let Some(gradient) = found.get(&self.variables[name]) else { continue };
            let sink = gradients.sink(*parameter)?;
            let total = if sink.accumulate { (gradient.detach() + &sink.tensor)? } else { gradient.contiguous()? };
            self.weights.site().copy(&total, &sink.tensor)?;
        }
        Ok(())
    }

    /// Fails unless every trained variable got a gradient in some micro-batch.
    pub(super) fn require_gradients(&self, gradients: &Gradients) -> Result<()> {
        require_none_missing(&gradients.missing().map(String::from).collect::<Vec<_>>())
    }

    /// Sets the variables that the model computes with.
    pub(super) fn set(&self, values: &Values) -> Result<()> {
        for (name, value) in self.named(values)? {
            let variable = &self.variables[&name];
            variable.set(&value.to_dtype(variable.dtype())?)?;
        }
        Ok(())
    }

    /// Sets the variables to the weights that the optimiser has made.
    pub(super) fn publish(&self) -> Result<()> {
        self.set(&Values { trained: self.weights.trained().clone(), frozen: None })
    }

    /// Mirrors the frozen variables, which the model may have changed, as a batch norm does.
    pub(super) fn collect_frozen(&self) -> Result<Tensor> {
        for (name, mirror) in self.weights.split_frozen(self.weights.frozen())? {
            self.weights.site().copy(&self.variables[&name].as_detached_tensor(), &mirror)?;
        }
        Ok(self.weights.frozen().clone())
    }

    /// Each of `values` under its variable's name, on the device.
    pub(super) fn named(&self, values: &Values) -> Result<Named> {
        let device = self.weights.site().runtime().device();
        let mut named = self.weights.split(&values.trained.to_device(device)?)?;
        if let Some(frozen) = values.frozen.as_ref().filter(|frozen| frozen.elem_count() > 0) {
            named.extend(self.weights.split_frozen(&frozen.to_device(device)?)?);
        }
        Ok(named)
    }

    /// The state in the folder of a `checkpoint` that has had so many `updates`.
    pub(super) fn read(&self, checkpoint: &Path, updates: u64) -> Result<NetworkState> {
        let weights = WeightFile::open(checkpoint.join(WEIGHTS))?;
        let moments = WeightFile::open(checkpoint.join(OPTIMIZER))?;
        let names = || weights.tensors().iter().map(|tensor| tensor.name.as_str());
        if let Some(extra) =
            names().filter_map(|name| name.strip_prefix("model.")).find(|name| !self.variables.contains_key(*name))
        {
            return Err(Error::reading(checkpoint, format!("it has the variable {extra}, which this model lacks")));
        }
        let mut state =
            NetworkState::read(&self.weights, &weights, &moments, updates)?.read_buffers(&self.weights, &weights)?;
        if names().any(|name| name.starts_with("ema.")) {
            state = state.read_average(&self.weights, &weights)?;
        }
        Ok(state)
    }
}
