//! A run's validation: what is trained on, what is monitored, and a sheet of pictures.

use sconce_fit::{Picture, Scores};
use sconce_models::source::Hub;
use sconce_models::vision::{Autoencoder, Inception, Lpips};
use sconce_runtime::Result;

use super::images::spread;
use super::skips::too_many_unreadable;
use super::task::ImageTask;
use crate::Evaluator;
use crate::config::Config;
use crate::data::Image;
use crate::output::sheet;

const SHEET_IMAGES: usize = 8;

/// The networks that validation needs, and training does not.
pub(super) struct Validators {
    lpips: Option<Lpips>,
    inception: Option<Inception>,
}

impl Validators {
    pub(super) fn open(config: &Config, model: &Autoencoder, hub: &Hub) -> Result<Self> {
        let is_only_monitored = config.validates_lpips() && config.lpips.weight == 0.0;
        let inception = || Inception::open(model.runtime(), config.fid.inception.as_deref(), hub);
        Ok(Self {
            lpips: is_only_monitored.then(|| config.lpips.open(model.runtime(), hub)).transpose()?,
            inception: config.validates_fid().then(inception).transpose().map_err(|error| error.within("`[fid]`"))?,
        })
    }
}

impl ImageTask {
    pub(super) fn score(&mut self, model: &Autoencoder) -> Result<Scores> {
        let val = &self.images.val;
        let shown = spread(val.len(), SHEET_IMAGES);
        let mut pictures = Vec::new();
        let mut first_here = true;
        let may_be_shown = |index| std::mem::take(&mut first_here) || shown.contains(&index);
        // The masks are the same at every validation, so that its losses can be compared.
        let lpips = self.trainer.lpips().or(self.validators.lpips.as_ref());
        let evaluator = lpips.into_iter().fold(Evaluator::new(model), Evaluator::lpips);
        let evaluation = self
            .validators
            .inception
            .iter()
            .fold(evaluator, Evaluator::fid)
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
        // The adversarial term is left out: it is against a discriminator that changes, so no two values compare.
        let perceptual = evaluation.lpips.filter(|_| self.config.lpips.weight > 0.0);
        let metrics = [
            ("psnr", Some(evaluation.psnr)),
            ("ssim", Some(evaluation.ssim)),
            ("pixel_loss", perceptual.map(|_| evaluation.loss)),
            ("lpips", evaluation.lpips),
            ("fid", evaluation.fid),
        ];
        Ok(Scores {
            loss: evaluation.loss + self.config.lpips.weight * perceptual.unwrap_or_default(),
            metrics: metrics.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect(),
            picture: if self.trainer.ranks().is_first() { Some(picture(&sheet(&pictures)?)?) } else { None },
        })
    }
}

fn picture(sheet: &Image) -> Result<Picture> {
    Ok(Picture { tag: "reconstructions", width: sheet.width(), height: sheet.height(), png: sheet.to_png()? })
}
