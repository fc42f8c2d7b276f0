//! From a config and a folder, new or resumed, to a task that is ready for its next step.

use std::path::Path;

use sconce_fit::checkpoint::Store;
use sconce_fit::{Folder, Lock, Options, Ranks, inherit_pins};
use sconce_models::source::Hub;
use sconce_models::vision::{Blueprint, Trainable};
use sconce_runtime::{Error, Result, Runtime, RuntimeOptions};

use super::images::Images;
use super::resume::adopt;
use super::skips::Skips;
use super::task::ImageTask;
use super::validation::Validators;
use super::{Fingerprints, Run};
use crate::Trainer;
use crate::checkpoint::{self, Checkpoint};
use crate::config::Config;
use crate::trainer::Critics;

impl Run<'_> {
    pub(super) fn set_up(self, ranks: &Ranks) -> Result<(ImageTask, Options)> {
        let Self { mut config, out, resume, options, hub, default_images, loss, stop, .. } = self;
        config.validate()?;
        // For what is true of every rank.
        let notices = if ranks.is_first() { options.clone() } else { Runtime::options() };
        let early_lock = if ranks.is_first() && out.exists() { Some(claim(&out, resume)?) } else { None };
        let mut images = Images::open(&config.data, default_images)?;
        let store = Store::of_run(&out);
        let mut checkpoint: Option<Checkpoint> = store.resume_point(ranks, |warning| notices.notify(warning))?;
        if let Some(checkpoint) = &checkpoint {
            images = images.kept_as_begun(&config.data, &checkpoint.state.task.data_fingerprint);
        }
        for note in &images.notes {
            notices.notify(note);
        }
        let names = images.train.fingerprint();
        require_same_run(ranks, &config, &names)?;
        let fingerprints = Fingerprints::of(&images, ranks)?;
        let (blueprint, trainable) = match &mut checkpoint {
            Some(checkpoint) => {
                adopt(checkpoint, &mut config, &notices)?;
                if let Some(change) = fingerprints.training_change(&names, &checkpoint.state) {
                    notices.notify(change);
                }
                let trainable =
                    if checkpoint.state.task.frozen_encoder { Trainable::Decoder } else { Trainable::Everything };
                (checkpoint::blueprint(checkpoint)?.use_average(false), trainable)
            }
            None => first_model(&mut config, &out, resume, &hub, &notices)?,
        };
        let images = images.read_as(blueprint.architecture.pixel_format())?;
        let runtime = open_runtime(options, &config, checkpoint.as_ref(), &blueprint, ranks)?;
        let model = blueprint.build(&runtime, trainable, config.train.seed)?;

        // Before the trainer, which plans for the memory that is left.
        let validators = Validators::open(&config, &model, &hub)?;
        let mut planned = config.clone();
        let plan = checkpoint.as_ref().map(|checkpoint| checkpoint.state.task.plan);
        let plan = plan.filter(|plan| plan.ranks == ranks.size());
        planned.train.micro_batch = config.train.micro_batch.or(plan.map(|plan| plan.micro_batch));
        let mut trainer = Trainer::with_critics(model, &planned, images.train.len(), ranks, Critics::Named(&hub))?;
        runtime.check_pins()?;
        for note in config.idle_settings(&trainer.timeline()) {
            notices.notify(note);
        }
        if let Some(loss) = loss {
            trainer.set_loss(loss);
        }
        if let Some(checkpoint) = &checkpoint {
            // It holds for this resume only, so that later pins survive the next one.
            if !std::mem::take(&mut config.runtime.forget_pins)
                && let added @ 1.. = inherit_pins(&runtime, &checkpoint.state.runtime)
            {
                notices.notify(format!(
                        "{added} modules stay in f32, as in the checkpoint. If the cause is cured, set `runtime.forget_pins = true`"
                    ));
            }
            trainer.restore(&checkpoint::snapshot(checkpoint, &trainer)?)?;
        }

        let mut folder = None;
        if ranks.is_first() {
            let lock = early_lock.map_or_else(|| claim(&out, resume), Ok)?;
            folder = Some(Folder::open(&out, lock, &config.to_toml()?, trainer.steps_taken())?);
        }
        let options = Options {
            train: config.train.clone(),
            timeline: trainer.timeline(),
            ema: config.optimizer.ema,
            ranks: ranks.clone(),
            store,
            folder,
            stop,
            step: trainer.steps_taken(),
            validation_has_changed: checkpoint
                .as_ref()
                .is_some_and(|earlier| fingerprints.val_differs_from(&earlier.state)),
            history: checkpoint.map(|checkpoint| checkpoint.state.history).unwrap_or_default(),
        };
        let frozen_encoder = trainable == Trainable::Decoder;
        let task = ImageTask {
            config,
            frozen_encoder,
            trainer,
            validators,
            images,
            names,
            fingerprints,
            skips: Skips::default(),
            loader: None,
        };
        Ok((task, options))
    }
}

/// Locks the folder `out`, which may hold a run only if that is to be resumed.
fn claim(out: &Path, resume: bool) -> Result<Lock> {
    let lock = Lock::take(out)?;
    if !resume && Folder::holds_run(out) {
        let out = out.display();
        return Err(Error::input(format!(
            "{out} already holds a run: resume it with `--resume`, or choose another folder"
        )));
    }
    Ok(lock)
}

/// The model of a run that has no checkpoint.
fn first_model(
    config: &mut Config,
    out: &Path,
    resume: bool,
    hub: &Hub,
    notices: &RuntimeOptions,
) -> Result<(Blueprint, Trainable)> {
    if resume && out.join("final").exists() {
        let out = out.display();
        return Err(Error::input(format!("the run in {out} has finished, and has no checkpoint left to go on from")));
    }
    if resume {
        notices.notify(format!("{} has no checkpoint, so the run starts at the beginning", out.display()));
    }
    if std::mem::take(&mut config.runtime.forget_pins) {
        notices.notify("`runtime.forget_pins` has no effect, since there is no checkpoint to resume from");
    }
    config.model.open(hub)
}

/// Prefers the device that the run was on, then the config's, then the one that the weights were saved on.
fn open_runtime(
    mut options: RuntimeOptions,
    config: &Config,
    checkpoint: Option<&Checkpoint>,
    blueprint: &Blueprint,
    ranks: &Ranks,
) -> Result<Runtime> {
    let earlier = checkpoint.map(|checkpoint| &checkpoint.state);
    let same_setting =
        earlier.filter(|state| state.task.config.runtime.device == config.runtime.device && ranks.size() == 1);
    let device = same_setting
        .map(|state| state.runtime.device.to_string())
        .or(config.runtime.device.clone().filter(|device| device != "auto"))
        .or(blueprint.saved_on().map(Into::into));
    if let Some(device) = device {
        options = options.saved_on(device);
    }
    if let Some(precision) = config.runtime.dtype {
        options = options.precision(precision);
    }
    for glob in &config.runtime.pin_f32 {
        options = options.pin_f32(glob);
    }
    ranks.open_runtime(options)
}

/// Ranks may differ in where their files are and in how they compute, and in nothing that defines the run.
fn require_same_run(ranks: &Ranks, config: &Config, names: &str) -> Result<()> {
    let mut shared = Config { runtime: Default::default(), ..config.clone() };
    shared.data.train = None;
    shared.data.val = None;
    shared.data.workers = 0;
    shared.model.from = None;
    shared.model.encoder.from = None;
    shared.model.latent_statistics = None;
    shared.lpips.vgg.clear();
    shared.lpips.heads = None;
    shared.fid.inception = None;
    shared.discriminator.backbone.clear();
    if let Some(rank) = ranks.odd_one_out(|| shared.to_toml())? {
        return Err(Error::input(format!("the config of rank {rank} is not rank 0's")));
    }
    match ranks.odd_one_out(|| Ok(names.to_owned()))? {
        Some(rank) => Err(Error::input(format!("rank {rank} finds other training images than rank 0"))),
        None => Ok(()),
    }
}
