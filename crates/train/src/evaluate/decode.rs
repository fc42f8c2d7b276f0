//! From latents on disk to a picture file for each.

use std::path::PathBuf;

use rayon::prelude::*;
use sconce_models::vision::{Autoencoder, Resolution, Task};
use sconce_runtime::supervised::{Message, send};
use sconce_runtime::{Error, Result};
use serde::Serialize;

use super::Evaluator;
use crate::data::Image;
use crate::latents::Latents;

/// What a decoding wrote.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Decoded {
    /// Pictures in all.
    pub images: usize,
    /// How many of them were there already.
    pub resumed: usize,
    /// Their size.
    pub size: Resolution,
}

impl Evaluator<'_> {
    /// Draws each of `latents` and [saves](Image::save) it at its place in `paths`. With `resume`, files that exist are
    /// kept. The model runs at the size that the latents have.
    pub fn decode(&self, latents: &Latents, paths: &[PathBuf], resume: bool) -> Result<Decoded> {
        self.ranks.together(|| {
            let model = self.model_for(latents)?;
            if paths.len() != latents.names().len() {
                return Err(Error::input(format!("{} latents have {} paths", latents.names().len(), paths.len())));
            }
            if latents.has_flipped() {
                self.ranks.notify(model.runtime(), "only `latents` are decoded, and not `latents_flip`");
            }
            let is_missing = |row: &usize| self.ranks.is_first() && !(resume && paths[*row].exists());
            let missing: Vec<usize> = self.ranks.first((0..paths.len()).filter(is_missing).collect())?;
            let mut plan = self.batches(&model)?;
            let mut done = paths.len() - missing.len();
            for turn in missing.chunks(self.ranks.least(plan.batch())? * self.ranks.size()) {
                let rows = turn[self.ranks.share(turn.len())].iter().copied().map(Ok);
                plan.for_each_batch(rows, |rows| draw(&model, latents, rows, paths))?;
                send(&Message::Progress);
                self.ranks.barrier()?;
                done += turn.len();
                (self.on_progress)(done)?;
            }
            Ok(Decoded { images: paths.len(), resumed: paths.len() - missing.len(), size: model.architecture().size() })
        })
    }

    fn model_for(&self, latents: &Latents) -> Result<Autoencoder> {
        let (architecture, [channels, height, width]) = (self.model.architecture(), latents.shape());
        if !matches!(architecture.task, Task::Rae { .. }) {
            return Err(Error::input("only an RAE decodes latents, and this model is a ViT-MAE"));
        }
        let wanted = architecture.encoder.stack.width;
        if channels != wanted {
            let found = format!("the latents are [{channels}, {height}, {width}]");
            return Err(Error::input(format!("{found}, and this model's have {wanted} channels, which come first")));
        }
        match (latents.standardised(), self.is_standardised()) {
            (Some(true), false) => Err(Error::input("the latents are standardised, and this model has no statistics")
                .advise("Give those that they were encoded with as `--latent-statistics`")),
            (Some(false), true) => Err(Error::input("the latents are not standardised, and this model has statistics")
                .advise("Decode them with the model that encoded them")),
            _ => self
                .model
                .at_size([height, width].map(|count| count.saturating_mul(architecture.decoder_patch())).into()),
        }
    }
}

fn draw(model: &Autoencoder, latents: &Latents, rows: &[usize], paths: &[PathBuf]) -> Result<()> {
    let (size, format) = (model.architecture().size(), model.architecture().pixel_format());
    let pixels = model.decode(&latents.read(rows)?)?;
    let pictures = pixels.par_chunks(pixels.len() / rows.len()).zip(rows);
    pictures.try_for_each(|(pixels, row)| Image::with_format(size, format, pixels.into())?.save(&paths[*row]))
}
