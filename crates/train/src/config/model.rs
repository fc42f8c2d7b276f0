//! The `[model]` table, and the model that it describes.

use sconce_models::source::Hub;
use sconce_models::vision::{Architecture, Blueprint, EncoderConfig, Stack, Task, Trainable};
use sconce_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::checkpoint::open_model;

/// Which kind of decoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kind {
    /// Masked reconstruction.
    Mae,
    /// Whole images from a frozen encoder.
    Rae,
}

/// The `[model]` table. What is left out comes from the model that is loaded, or else from its paper.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The kind of decoder. Without `from`, the default is `rae`.
    pub kind: Option<Kind>,
    /// A whole model to go on from.
    pub from: Option<String>,
    /// Whether only the decoder is trained. The default is yes for RAE and for an encoder named in `encoder.from`.
    pub freeze_encoder: Option<bool>,
    /// The side of the images.
    pub image_size: Option<usize>,
    /// MAE: the share of patches that is hidden.
    pub mask_ratio: Option<f64>,
    /// MAE: whether each target patch is standardised.
    pub normalised_targets: Option<bool>,
    /// RAE: the largest deviation of the noise on the features.
    pub latent_noise: Option<f64>,
    /// RAE: a `stat.pt` with the mean and variance of the latents.
    pub latent_statistics: Option<String>,
    /// The encoder: one to load, or the sizes of a fresh one.
    pub encoder: PartConfig,
    /// The sizes of a fresh decoder.
    pub decoder: PartConfig,
}

/// The `[model.encoder]` and `[model.decoder]` tables.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PartConfig {
    /// For the encoder: a Hub id, a folder or a file to load it from.
    pub from: Option<String>,
    /// A preset that the keys below change: `S`, `B`, `L` or `XL`.
    pub size: Option<String>,
    /// The width of the residual stream.
    pub width: Option<usize>,
    /// Blocks.
    pub layers: Option<usize>,
    /// Attention heads.
    pub heads: Option<usize>,
    /// The width inside the MLP. If only `width` is given, four times that.
    pub mlp: Option<usize>,
    /// The side of a patch: MAE's encoder or RAE's decoder.
    pub patch: Option<usize>,
}

impl PartConfig {
    fn has_sizes(&self) -> bool {
        *self != Self { from: self.from.clone(), ..Self::default() }
    }

    fn stack(&self, default_size: &str) -> Result<Stack> {
        let mut stack = Stack::preset(self.size.as_deref().unwrap_or(default_size))?;
        stack.mlp = self.mlp.or(self.width.map(|width| width.saturating_mul(4))).unwrap_or(stack.mlp);
        stack.width = self.width.unwrap_or(stack.width);
        stack.layers = self.layers.unwrap_or(stack.layers);
        stack.heads = self.heads.unwrap_or(stack.heads);
        Ok(stack)
    }
}

fn refuse(applies: bool, problem: &str) -> Result<()> {
    if applies { Err(Error::input(problem)) } else { Ok(()) }
}

impl ModelConfig {
    /// Finds the model's files, fetching them if need be, and says which parameters are trained.
    pub fn open(&self, hub: &Hub) -> Result<(Blueprint, Trainable)> {
        refuse(
            self.decoder.from.is_some(),
            "a decoder is loaded with its encoder: use `model.from`, not `model.decoder.from`",
        )?;
        refuse(self.encoder.from.is_some() && self.encoder.has_sizes(), "`model.encoder` has both `from` and sizes")?;
        let mut blueprint = match &self.from {
            Some(name) => {
                let parts = self.encoder != PartConfig::default() || self.decoder.has_sizes();
                refuse(
                    parts,
                    "`model.from` names a whole model, so `model.encoder` and `model.decoder` must be left out",
                )?;
                open_model(name, hub).map_err(|error| error.within("`model.from`"))?
            }
            None => self.assemble(hub)?,
        };
        self.apply_settings(&mut blueprint.architecture)?;
        if let Some(file) = &self.latent_statistics {
            let given = blueprint.with_latent_statistics(Some(file.as_ref()));
            blueprint = given.map_err(|error| error.within("`model.latent_statistics`"))?;
        }
        let is_rae = matches!(blueprint.architecture.task, Task::Rae { .. });
        refuse(
            self.kind.is_some_and(|kind| (kind == Kind::Rae) != is_rae),
            "`model.kind` is not the kind of `model.from`",
        )?;
        let frozen = self.freeze_encoder.unwrap_or(is_rae || self.encoder.from.is_some());
        Ok((blueprint, if frozen { Trainable::Decoder } else { Trainable::Everything }))
    }

    fn assemble(&self, hub: &Hub) -> Result<Blueprint> {
        let is_mae = self.kind == Some(Kind::Mae);
        let mut decoder = self.decoder.stack(if is_mae { "S" } else { "B" })?;
        let complete = |encoder: EncoderConfig| {
            if !is_mae {
                return Architecture::rae(encoder, decoder);
            }
            // transformers has one epsilon for both halves.
            decoder.epsilon = encoder.stack.epsilon;
            Architecture::mae(encoder, decoder)
        };
        if let Some(name) = &self.encoder.from {
            return Blueprint::on_encoder(name, hub, complete).map_err(|error| error.within("`model.encoder.from`"));
        }
        refuse(
            !is_mae && !self.encoder.has_sizes(),
            "the config names no model: set `model.encoder.from`, `model.from`, or `model.kind = \"mae\"`",
        )?;
        let mut encoder = EncoderConfig::mae(self.encoder.stack("B")?);
        encoder.patch = self.encoder.patch.unwrap_or(encoder.patch);
        encoder.size = self.image_size.filter(|_| is_mae).unwrap_or(encoder.patch.saturating_mul(14));
        Ok(Blueprint::fresh({ complete }(encoder)))
    }

    fn apply_settings(&self, architecture: &mut Architecture) -> Result<()> {
        let encoder = &architecture.encoder;
        match &mut architecture.task {
            Task::Mae { mask_ratio, normalised_targets, .. } => {
                refuse(
                    self.latent_noise.is_some() || self.decoder.patch.is_some(),
                    "`model.latent_noise` and `model.decoder.patch` are for RAE only",
                )?;
                let fixed = format!(
                    "`model.image_size` must be {}, which this ViT-MAE's position tables were made for",
                    encoder.size
                );
                refuse(self.image_size.is_some_and(|size| size != encoder.size), &fixed)?;
                *mask_ratio = self.mask_ratio.unwrap_or(*mask_ratio);
                *normalised_targets = self.normalised_targets.unwrap_or(*normalised_targets);
            }
            Task::Rae { encoder_input, patch, noise, .. } => {
                refuse(
                    self.mask_ratio.is_some() || self.normalised_targets.is_some(),
                    "`model.mask_ratio` and `model.normalised_targets` are for MAE only",
                )?;
                *patch = self.decoder.patch.unwrap_or(*patch);
                *noise = self.latent_noise.unwrap_or(*noise);
                if let Some(size) = self.image_size {
                    refuse(
                        size == 0 || !size.is_multiple_of(*patch),
                        &format!("`model.image_size` must be a multiple of the decoder's patch of {patch}"),
                    )?;
                    *encoder_input = (size / *patch).saturating_mul(encoder.patch);
                }
            }
            _ => {}
        }
        Ok(())
    }
}
