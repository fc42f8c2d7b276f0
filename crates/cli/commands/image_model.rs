//! An image model on the command line, and what is said of its weights.

use sconce::models::vision::{Autoencoder, Blueprint, WeightSet};
use sconce::train::Ranks;
use sconce::train::checkpoint::open_model;
use sconce::{Error, Result, Runtime};
use serde_json::{Value, json};

use crate::common::Common;
use crate::console::Console;

#[derive(clap::Args)]
pub struct Model {
    /// A Hub id, a model folder, a run, a checkpoint, or an RAE YAML file
    pub model: String,
    /// From a run or a training checkpoint, take the weights themselves and not their moving average
    #[arg(long)]
    no_ema: bool,
}

impl Model {
    /// Loads it on the runtime that the flags and its files agree on.
    pub fn load(&self, common: &Common, console: &Console, ranks: &Ranks) -> Result<Autoencoder> {
        let blueprint = self.open(common, console)?;
        self.load_on(&blueprint, &common.runtime_for(&blueprint, console, ranks)?)
    }

    pub fn open(&self, common: &Common, console: &Console) -> Result<Blueprint> {
        Ok(open_model(&self.model, &common.hub(console))?.use_average(!self.no_ema))
    }

    pub fn load_on(&self, blueprint: &Blueprint, runtime: &Runtime) -> Result<Autoencoder> {
        let model = blueprint.load(runtime)?;
        if self.no_ema && model.origin().weights != Some(WeightSet::Trained) {
            let error = Error::input(format!(
                "`--no-ema` cannot be honoured: {} has one set of weights, which may be a moving average, and no \
                 checkpoint that it was written from",
                self.model
            ));
            return Err(error.advise("Name a training checkpoint, or leave the flag out"));
        }
        Ok(model)
    }
}

/// Adds `step` and `weights` to a result, where the model has them.
pub fn with_origin(mut result: Value, model: &Autoencoder) -> Value {
    if let (Value::Object(result), Value::Object(origin)) = (&mut result, json!(model.origin())) {
        result.extend(origin);
    }
    result
}

/// The same for people, such as "ema, at step 200".
pub fn describe_origin(model: &Autoencoder) -> Option<String> {
    match (model.origin().weights, model.origin().step) {
        (Some(weights), Some(step)) => Some(format!("{weights}, at step {step}")),
        (Some(weights), None) => Some(weights.to_string()),
        (None, step) => step.map(|step| format!("at step {step}")),
    }
}

pub fn with_origin_line(text: String, model: &Autoencoder) -> String {
    match describe_origin(model) {
        Some(origin) => format!("weights: {origin}\n{text}"),
        None => text,
    }
}
