//! The image trainer and its data, as a task of the training loop.

use std::path::Path;

use sconce_fit::checkpoint::Contents;
use sconce_fit::{Scores, Snapshot, Task};
use sconce_models::vision::Autoencoder;
use sconce_runtime::{Error, Result, Runtime};

use super::Fingerprints;
use super::images::{Images, training_transform};
use super::skips::{Skips, too_many_unreadable};
use super::validation::Validators;
use crate::checkpoint::{self, Checkpoint, Plan, Record};
use crate::config::{Config, worker_count};
use crate::data::{Skipped, TrainingBatches};
use crate::{Step, Trainer};

pub(super) struct ImageTask {
    pub(super) config: Config,
    pub(super) frozen_encoder: bool,
    pub(super) trainer: Trainer,
    pub(super) validators: Validators,
    pub(super) images: Images,
    /// The fingerprint of the training images' names.
    pub(super) names: String,
    pub(super) fingerprints: Fingerprints,
    pub(super) skips: Skips,
    /// From the trainer's next step on. It starts when it is first needed.
    pub(super) loader: Option<TrainingBatches>,
}

impl Task for ImageTask {
    const SAMPLES: &'static str = "images";
    const MAXIMISED: &'static [&'static str] = &["psnr", "ssim"];

    /// Packed pixels.
    type Batch = Vec<u8>;
    type Step = Step;
    type Model = Autoencoder;
    type Record = Record;

    fn runtime(&self) -> &Runtime {
        self.trainer.model().runtime()
    }

    fn next_batch(&mut self) -> Result<Vec<u8>> {
        let loader = match &mut self.loader {
            Some(loader) => loader,
            None => self.loader.insert(self.start_loader()?),
        };
        let batch = loader.next().ok_or_else(|| Error::failed("the image loader stopped"))??;
        let skipped = self.trainer.ranks().all(batch.skipped)?.concat();
        self.note_skipped(&skipped)?;
        Ok(batch.pixels)
    }

    fn step(&mut self, pixels: &Vec<u8>, spot_check: bool) -> Result<Step> {
        self.trainer.step(pixels, spot_check)
    }

    fn snapshot(&self) -> Result<Snapshot> {
        self.trainer.snapshot()
    }

    fn restore(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.loader = None;
        self.trainer.restore(snapshot)
    }

    fn contents(&self, snapshot: &Snapshot) -> Result<Contents<Record>> {
        let record = Record {
            architecture: self.trainer.model().architecture().clone(),
            frozen_encoder: self.frozen_encoder,
            config: self.config.clone(),
            data_fingerprint: self.names.clone(),
            contents: Some(self.fingerprints.clone()),
            discriminator_updates: None,
            plan: Plan {
                micro_batch: self.trainer.micro_batch(),
                threads: rayon::current_num_threads(),
                ranks: self.trainer.ranks().size(),
            },
        };
        checkpoint::contents(record, snapshot, &self.trainer)
    }

    fn model(&self, checkpoint: Option<&Path>) -> Result<Autoencoder> {
        match checkpoint {
            Some(path) => checkpoint::blueprint(&Checkpoint::open(path)?)?.load(self.runtime()),
            None => self.trainer.averaged_view(),
        }
    }

    fn validate(&mut self, model: &Autoencoder) -> Result<Scores> {
        self.score(model)
    }

    fn export(&self, model: &Autoencoder, folder: &Path) -> Result<()> {
        model.export(folder)
    }
}

impl ImageTask {
    pub(super) fn notify(&self, message: impl std::fmt::Display) {
        self.trainer.ranks().notify(self.runtime(), message);
    }

    fn start_loader(&self) -> Result<TrainingBatches> {
        let Config { data, train, .. } = &self.config;
        let images = self.images.train.clone();
        let architecture = self.trainer.model().architecture();
        let transform = (training_transform(architecture, data.augment)?, architecture.size());
        let slots = (train.batch, self.trainer.ranks().share(train.batch));
        let first = self.trainer.steps_taken();
        let tolerated = (!self.runtime().is_strict()).then(|| data.tolerated(images.len()));
        Ok(TrainingBatches::new(images, transform, train.seed, slots, first, worker_count(data.workers), tolerated))
    }

    /// Lists and announces unreadable training images, and fails once there have been too many.
    fn note_skipped(&mut self, files: &[Skipped]) -> Result<()> {
        let images = self.images.train.len();
        let tolerated = self.config.data.tolerated(images);
        for file in files {
            if self.skips.count_in_training(file) > tolerated {
                return Err(too_many_unreadable("training", images, tolerated, file));
            }
            if self.skips.add(file) {
                self.notify(format!("skipped {}: {}", file.path, file.reason));
            }
        }
        Ok(())
    }
}
