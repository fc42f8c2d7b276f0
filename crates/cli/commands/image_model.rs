//! An image model on the command line, and what is said of its weights.

use std::path::PathBuf;

use sconce::models::vision::{Autoencoder, Blueprint, Resolution, Task, Trainable, WeightSet, Window};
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
    #[command(flatten)]
    pub images: Images,
}

/// The flags that change what images a model takes.
#[derive(clap::Args)]
pub struct Images {
    /// Run at another size, with interpolated positions: a side, or height and width [default: the model's]
    #[arg(long, value_name = "N|HxW")]
    pub image_size: Option<Resolution>,
    /// Read images at their own depth, with these stored values as black and white [default: the model's]
    #[arg(long, value_name = "BLACK,WHITE", allow_hyphen_values = true)]
    window: Option<Window>,
}

impl Images {
    pub fn apply(&self, mut blueprint: Blueprint) -> Result<Blueprint> {
        blueprint.architecture.window = self.window.or(blueprint.architecture.window);
        match self.image_size {
            Some(size) => blueprint.at_size(size).map_err(|error| error.within("`--image-size`")),
            None => Ok(blueprint),
        }
    }
}

#[derive(clap::Args)]
pub struct Masking {
    /// The share of patches that a ViT-MAE hides [default: the model's, and for `encode` 0]
    #[arg(long, value_name = "R")]
    mask_ratio: Option<f64>,
}

impl Masking {
    pub fn apply(&self, mut blueprint: Blueprint) -> Result<Blueprint> {
        match (self.mask_ratio, &mut blueprint.architecture.task) {
            (None, _) => {}
            (Some(ratio), Task::Mae { mask_ratio, .. }) => *mask_ratio = ratio,
            (Some(_), _) => return Err(Error::input("`--mask-ratio` is for ViT-MAE: an RAE hides nothing")),
        }
        Ok(blueprint)
    }
}

#[derive(clap::Args)]
pub struct Statistics {
    /// Give an RAE the statistics that `latent-stats` wrote, in place of any that it has
    #[arg(long, value_name = "FILE")]
    latent_statistics: Option<PathBuf>,
}

impl Statistics {
    pub fn apply(&self, blueprint: Blueprint) -> Result<Blueprint> {
        match &self.latent_statistics {
            Some(file) => blueprint.with_latent_statistics(Some(file)),
            None => Ok(blueprint),
        }
    }
}

/// Loads a blueprint that only encodes, on the runtime that the flags and its files agree on.
pub fn load_encoder(blueprint: &Blueprint, common: &Common, console: &Console, ranks: &Ranks) -> Result<Autoencoder> {
    let model = blueprint.build(&common.runtime_for(blueprint, console, ranks)?, Trainable::Nothing, 0)?;
    model.runtime().check_pins().map(|()| model)
}

impl Model {
    /// Loads `blueprint` on the runtime that the flags and its files agree on.
    pub fn load(
        &self,
        blueprint: &Blueprint,
        common: &Common,
        console: &Console,
        ranks: &Ranks,
    ) -> Result<Autoencoder> {
        self.load_on(blueprint, &common.runtime_for(blueprint, console, ranks)?)
    }

    pub fn open(&self, common: &Common, console: &Console) -> Result<Blueprint> {
        self.images.apply(open_model(&self.model, &common.hub(console))?.use_average(!self.no_ema))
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

/// What is said beside the pixel metrics of a ViT-MAE with normalised targets.
pub const FLATTERED: &str = "the pictures take each patch's level and contrast from the original, which flatters them";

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
