//! The image trainer and its data, as a task of the training loop.

use std::path::Path;

use sconce_fit::checkpoint::Contents;
use sconce_fit::{Picture, Scores, Snapshot, Task};
use sconce_models::vision::Autoencoder;
use sconce_runtime::{Error, Result, Runtime};

use super::Fingerprints;
use super::images::{Images, spread, training_transform};
use super::skips::{Skips, too_many_unreadable};
use crate::checkpoint::{self, Checkpoint, Plan, Record};
use crate::config::{Config, worker_count};
use crate::data::{Image, Skipped, TrainingBatches};
use crate::output::sheet;
use crate::{Evaluator, Step, Trainer};

const SHEET_IMAGES: usize = 8;

pub(super) struct ImageTask {
    pub(super) config: Config,
    pub(super) frozen_encoder: bool,
    pub(super) trainer: Trainer,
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

    /// Packed RGB pixels.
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
        let val = &self.images.val;
        let shown = spread(val.len(), SHEET_IMAGES);
        let mut pictures = Vec::new();
        let mut first_here = true;
        let may_be_shown = |index| std::mem::take(&mut first_here) || shown.contains(&index);
        // The masks are the same at every validation, so that its losses can be compared.
        let evaluation = Evaluator::new(model)
            .seed(self.config.train.seed)
            .workers(self.config.data.workers)
            .ranks(self.trainer.ranks())
            .for_some(val, may_be_shown, |image| {
                if pictures.is_empty() || shown.contains(&image.index) {
                    pictures.push(image.pictures());
                }
                Ok(())
            })
            .map_err(|error| error.within("validation"))?;
        let tolerated = self.config.data.tolerated(val.len());
        // Stand-ins count against the training images' limit, when training meets them.
        if evaluation.skipped.len() > tolerated && !self.images.val_is_seen {
            return Err(too_many_unreadable("validation", val.len(), tolerated, &evaluation.skipped[0]));
        }
        for file in &evaluation.skipped {
            self.skips.add(file);
        }
        Ok(Scores {
            loss: evaluation.loss,
            metrics: [("psnr".into(), evaluation.psnr), ("ssim".into(), evaluation.ssim)].into(),
            picture: if self.trainer.ranks().is_first() { Some(picture(&sheet(&pictures)?)?) } else { None },
        })
    }

    fn export(&self, model: &Autoencoder, folder: &Path) -> Result<()> {
        model.export(folder)
    }
}

fn picture(sheet: &Image) -> Result<Picture> {
    Ok(Picture { tag: "reconstructions", width: sheet.width(), height: sheet.height(), png: sheet.to_png()? })
}

impl ImageTask {
    pub(super) fn notify(&self, message: impl std::fmt::Display) {
        self.trainer.ranks().notify(self.runtime(), message);
    }

    fn start_loader(&self) -> Result<TrainingBatches> {
        let Config { data, train, .. } = &self.config;
        let images = self.images.train.clone();
        let transform = training_transform(self.trainer.model().architecture(), data.augment)?;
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
