//! From a model and a config to a [`Trainer`].

use sconce_fit::{LossScale, Optimizer, Ranks, Reducer};
use sconce_models::source::Hub;
use sconce_models::vision::{Autoencoder, Discriminator, Keep, Lpips, Task};
use sconce_runtime::parameters::Gradients;
use sconce_runtime::stream::{BatchPlan, Bound};
use sconce_runtime::{Error, Result};

use super::Trainer;
use super::adversary::Adversary;
use super::batch_memory::limits_beside_batch;
use crate::config::Config;

/// On the CPU, larger micro-batches are no faster, and would take all the memory that other programs have left.
const CPU_MICRO_BATCH: usize = 256;

/// Where the frozen weights of LPIPS and of the discriminator come from.
#[derive(Clone, Copy)]
pub(crate) enum Critics<'a> {
    /// The files that the config names.
    Named(&'a Hub),
    /// The real shapes with random values, for benchmarks.
    Random,
}

impl Critics<'_> {
    fn lpips(self, model: &Autoencoder, Config { lpips, train, .. }: &Config) -> Result<Lpips> {
        Lpips::check_size(model.architecture().size())?;
        match self {
            Self::Named(hub) => lpips.open(model.runtime(), hub),
            Self::Random => Lpips::random(model.runtime(), train.seed),
        }
    }

    fn discriminator(self, model: &Autoencoder, config: &Config) -> Result<Discriminator> {
        let (runtime, heads, seed) = (model.runtime(), &config.discriminator.heads(), config.train.seed);
        match self {
            Self::Named(hub) => Discriminator::open(runtime, &config.discriminator.backbone, heads, seed, hub),
            Self::Random => Discriminator::random(runtime, heads, seed),
        }
        .map_err(|error| error.within("`[discriminator]`"))
    }
}

fn check(model: &Autoencoder, config: &Config, ranks: &Ranks) -> Result<()> {
    config.validate()?;
    let (batch, size, judged) = (config.train.batch, ranks.size(), config.lpips.weight + config.gan.weight > 0.0);
    Err(Error::input(if batch < size {
        format!("`train.batch` is {batch}, which leaves some of the {size} ranks no image")
    } else if model.weights().trained().elem_count() == 0 {
        "the model was loaded for inference: make it with `Blueprint::build` to train it".into()
    } else if judged && !matches!(model.architecture().task, Task::Rae { .. }) {
        "`lpips.weight` and `gan.weight` are for RAE only: ViT-MAE predicts no whole image".into()
    } else if judged && model.architecture().encoder.channels() != 3 {
        format!("`lpips.weight` and `gan.weight` need three channels, not {}", model.architecture().encoder.channels())
    } else {
        return Ok(());
    }))
}

impl Trainer {
    /// Prepares to train `model` in place, on a set of so many `images`, which give an epoch its length.
    ///
    /// The config's `model`, `data` and `runtime` tables are not read. Any Hub ids go to [`Hub::from_env`].
    pub fn new(model: Autoencoder, config: &Config, images: usize) -> Result<Self> {
        Self::on_ranks(model, config, images, &Ranks::default())
    }

    /// Like [`Self::new`], as one of `ranks`. Each starts from the same weights, on a runtime from
    /// [`Ranks::open_runtime`], and gives [`Self::step`] its [share](Ranks::share) of `train.batch`.
    pub fn on_ranks(model: Autoencoder, config: &Config, images: usize, ranks: &Ranks) -> Result<Self> {
        Self::with_critics(model, config, images, ranks, Critics::Named(&Hub::from_env()))
    }

    pub(crate) fn with_critics(
        model: Autoencoder,
        config: &Config,
        images: usize,
        ranks: &Ranks,
        critics: Critics,
    ) -> Result<Self> {
        ranks.together(|| {
            check(&model, config, ranks)?;
            let train = &config.train;
            let timeline = train.timeline(images);
            // All of these come before the plan, so that their memory is not planned for images.
            let reducer = Reducer::new(ranks, model.runtime())?;
            let lpips = (config.lpips.weight > 0.0).then(|| critics.lpips(&model, config)).transpose()?;
            let adversary = || Adversary::new(critics.discriminator(&model, config)?, config, timeline);
            let keep = if train.recompute { Keep::Inputs } else { Keep::Activations };
            Ok(Self {
                adversary: (config.gan.weight > 0.0).then(adversary).transpose()?,
                lpips: lpips.map(|lpips| (lpips, config.lpips.clone())),
                gradients: Gradients::new(&model.weights())?,
                optimizer: Optimizer::new(&config.optimizer, &model.weights())?,
                plan: plan(&model, config, keep, ranks)?,
                model,
                loss: None,
                keep,
                seed: train.seed,
                step: 0,
                timeline,
                loss_scale: LossScale::INITIAL,
                reducer,
                share: ranks.share(train.batch),
            })
        })
    }
}

fn plan(model: &Autoencoder, config: &Config, keep: Keep, ranks: &Ranks) -> Result<BatchPlan> {
    let automatic = if model.runtime().device().is_cpu() { CPU_MICRO_BATCH } else { usize::MAX };
    let wanted = config.train.micro_batch.unwrap_or(automatic).min(config.train.batch.div_ceil(ranks.size()));
    let footprint = model.footprint(keep);
    let limits = limits_beside_batch(model, config, ranks)?;
    let plan = BatchPlan::new(Some(wanted), &footprint, &limits)?;
    if !matches!(plan.bound_by(), Bound::Request { .. }) {
        let (batch, bound) = (plan.batch(), plan.bound_by());
        model.runtime().notify(format!("gradients are accumulated over micro-batches of {batch}: {bound}"));
    }
    // The same on every rank, so that all shrink it alike and give up alike.
    BatchPlan::new(Some(ranks.least(plan.batch())?), &footprint, &limits)
}
