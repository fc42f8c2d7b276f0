//! What a resumed run takes from its checkpoint, and what it says of the things that have changed since.

use sconce_fit::note_changed_average;
use sconce_runtime::placement::DeviceId;
use sconce_runtime::{Error, Result, RuntimeOptions};
use serde::{Deserialize, Serialize};

use super::images::Images;
use crate::Ranks;
use crate::checkpoint::{Checkpoint, State};
use crate::config::Config;

/// The fingerprints of the names and sizes of a run's images.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Fingerprints {
    train: String,
    val: String,
}

impl Fingerprints {
    /// Rank 0's, since it asks the file system about every image.
    pub(super) fn of(images: &Images, ranks: &Ranks) -> Result<Self> {
        let mut contents = Self { train: String::new(), val: String::new() };
        if ranks.is_first() {
            contents.train = images.train.content_fingerprint();
            contents.val = images.val.content_fingerprint();
        }
        ranks.first(contents)
    }

    /// Whether the validation images are known not to be those of `state`.
    pub(super) fn val_differs_from(&self, state: &State) -> bool {
        state.task.contents.as_ref().is_some_and(|before| before.val != self.val)
    }

    /// Says how the training images, whose names have the fingerprint `names`, differ from those of `state`.
    pub(super) fn training_change(&self, names: &str, state: &State) -> Option<String> {
        // A fingerprint begins with the number of images.
        let [was, is] = [&state.task.data_fingerprint, names].map(|text| text.split('-').next().unwrap_or_default());
        let how = if was != is {
            format!("there were {was} and there are {is}, so their order and the length of an epoch change")
        } else if state.task.data_fingerprint != names {
            "some have other names".into()
        } else if state.task.contents.as_ref().is_some_and(|before| before.train != self.train) {
            "some were replaced".into()
        } else {
            return None;
        };
        Some(format!("the training images are not the ones that this run began with: {how}"))
    }
}

/// Makes `config` agree with what `checkpoint` fixes, and refuses what would make it another run.
pub(super) fn adopt(checkpoint: &mut Checkpoint, config: &mut Config, options: &RuntimeOptions) -> Result<()> {
    let (state, before) = (&checkpoint.state, &checkpoint.state.task.config);
    config
        .train
        .require_same_run(&before.train)
        .map_err(|error| error.advise("To start a new run from its weights, name the checkpoint as `model.from`"))?;
    if state.task.discriminator_updates.is_some() {
        if config.gan.weight == 0.0 {
            options.notify("`gan.weight` is now 0, so later checkpoints will not hold the discriminator");
        } else if config.discriminator.heads() != before.discriminator.heads() {
            let keys = "`depths`, `kernel`, `groups`, `epsilon` or `spectral_norm`";
            return Err(Error::input(format!("a resumed run cannot change the discriminator's {keys}")));
        }
    }
    options.notify(format!("resuming from {}, which was saved on {}", checkpoint.path.display(), state.runtime.device));
    if config.model != before.model {
        options.notify("`[model]` differs from the checkpoint's, and the checkpoint's is used");
        config.model = before.model.clone();
    }
    if state.task.plan.threads != rayon::current_num_threads() && state.runtime.device == DeviceId::Cpu {
        options.notify(format!(
            "the run had {} threads, and with another number its last bits may differ",
            state.task.plan.threads
        ));
    }
    let decays = [before.optimizer.ema, config.optimizer.ema];
    note_changed_average(&mut checkpoint.state, decays, |notice| options.notify(notice));
    Ok(())
}
