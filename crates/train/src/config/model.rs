//! The `[model]` table, and the model that it describes.

use sconce_models::source::Hub;
use sconce_models::vision::{Architecture, Blueprint, EncoderConfig, Resolution, Stack, Task, Trainable, Window};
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
    /// The side of the images, or their height.
    pub image_size: Option<usize>,
    /// Their width, if they are not square. In TOML, `image_size = "192x256"` sets both.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_width: Option<usize>,
    /// For a fresh encoder: their channels, from 1 to 16.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub channels: Option<usize>,
    /// The stored values that are black and white. With it, images keep their depth.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<Window>,
    /// Taken off each channel, on a scale of 0 to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean: Option<Vec<f64>>,
    /// Then divides each channel.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub std: Option<Vec<f64>>,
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
    /// For an RAE's encoder: the blocks, from 0, whose normed outputs are averaged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layers_used: Option<Vec<usize>>,
    /// For an RAE's encoder: whether the deepest block's mean over the patches is added.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub add_spatial_mean: Option<bool>,
}

impl PartConfig {
    fn has_sizes(&self) -> bool {
        self.size.is_some() || [self.width, self.layers, self.heads, self.mlp, self.patch].iter().any(Option::is_some)
    }

    fn has_readout(&self) -> bool {
        self.layers_used.is_some() || self.add_spatial_mean.is_some()
    }

    /// Its sizes, with those of `default` where it names neither them nor a preset.
    fn stack(&self, default: Stack) -> Result<Stack> {
        let mut stack = self.size.as_deref().map_or(Ok(default), Stack::preset)?;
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
        refuse(self.decoder.has_readout(), "`layers_used` and `add_spatial_mean` belong to `model.encoder`")?;
        let mut blueprint = match &self.from {
            Some(name) => self.open_whole(name, hub)?,
            None => self.assemble(hub)?,
        };
        self.apply_pixels(&mut blueprint.architecture)?;
        self.apply_settings(&mut blueprint.architecture)?;
        if let Some(size) = self.size()? {
            blueprint = resized(blueprint, size).map_err(|error| error.within("`model.image_size`"))?;
        }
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

    fn size(&self) -> Result<Option<Resolution>> {
        refuse(
            self.image_size.is_none() && self.image_width.is_some(),
            "`model.image_width` needs `model.image_size`",
        )?;
        Ok(self.image_size.map(|height| Resolution { height, width: self.image_width.unwrap_or(height) }))
    }

    /// The model `name`. If that only describes its decoder, as RAE's training configs do, the sizes can be changed.
    fn open_whole(&self, name: &str, hub: &Hub) -> Result<Blueprint> {
        if self.encoder.from.is_some() || self.encoder.has_sizes() {
            return Err(Error::input(format!(
                "`model.from` is {name}, which names its own encoder, so `model.encoder` takes no `from` and no sizes"
            )));
        }
        let mut blueprint = open_model(name, hub).map_err(|error| error.within("`model.from`"))?;
        if self.decoder.has_sizes() && blueprint.has_decoder() {
            return Err(Error::input(format!(
                "`model.from` is {name}, which has a trained decoder, so `model.decoder` cannot change its sizes"
            )));
        }
        blueprint.architecture.decoder = self.decoder.stack(blueprint.architecture.decoder)?;
        Ok(blueprint)
    }

    fn assemble(&self, hub: &Hub) -> Result<Blueprint> {
        let is_mae = self.kind == Some(Kind::Mae);
        let mut decoder = self.decoder.stack(Stack::preset(if is_mae { "S" } else { "B" })?)?;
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
        let mut encoder = EncoderConfig::mae(self.encoder.stack(Stack::preset("B")?)?);
        encoder.patch = self.encoder.patch.unwrap_or(encoder.patch);
        let side = self.size()?.filter(|_| is_mae).map(|size| size.height.max(size.width));
        encoder.size = side.unwrap_or(encoder.patch.saturating_mul(14));
        encoder.set_channels(self.channels.unwrap_or(3)).map_err(|error| error.within("`model.channels`"))?;
        Ok(Blueprint::fresh({ complete }(encoder)))
    }

    fn apply_pixels(&self, architecture: &mut Architecture) -> Result<()> {
        let channels = architecture.encoder.channels();
        refuse(
            self.channels.is_some_and(|wanted| wanted != channels),
            &format!(
                "`model.channels` must be {channels}, which the loaded encoder takes. Grey is read as RGB by itself"
            ),
        )?;
        architecture.window = self.window.or(architecture.window);
        let stated = [("mean", &self.mean), ("std", &self.std)];
        for ((key, stated), values) in stated.into_iter().zip(architecture.encoder.statistics_mut()) {
            let Some(stated) = stated else { continue };
            refuse(
                stated.len() != channels,
                &format!("`model.{key}` must have a number for each of {channels} channels"),
            )?;
            values.iter_mut().zip(stated).for_each(|(value, stated)| *value = *stated as f32);
        }
        Ok(())
    }

    fn apply_settings(&self, architecture: &mut Architecture) -> Result<()> {
        match &mut architecture.task {
            Task::Mae { mask_ratio, normalised_targets, .. } => {
                refuse(
                    self.latent_noise.is_some() || self.decoder.patch.is_some(),
                    "`model.latent_noise` and `model.decoder.patch` are for RAE only",
                )?;
                refuse(
                    self.encoder.has_readout(),
                    "`model.encoder.layers_used` and `add_spatial_mean` are for RAE only",
                )?;
                *mask_ratio = self.mask_ratio.unwrap_or(*mask_ratio);
                *normalised_targets = self.normalised_targets.unwrap_or(*normalised_targets);
            }
            Task::Rae { patch, noise, readout, .. } => {
                refuse(
                    self.mask_ratio.is_some() || self.normalised_targets.is_some(),
                    "`model.mask_ratio` and `model.normalised_targets` are for MAE only",
                )?;
                *patch = self.decoder.patch.unwrap_or(*patch);
                *noise = self.latent_noise.unwrap_or(*noise);
                if let Some(blocks) = &self.encoder.layers_used {
                    refuse(blocks.is_empty(), "`model.encoder.layers_used` must name at least one block")?;
                    readout.layers_used.clone_from(blocks);
                }
                readout.add_spatial_mean = self.encoder.add_spatial_mean.unwrap_or(readout.add_spatial_mean);
            }
            _ => {}
        }
        Ok(())
    }
}

/// A trained decoder's positions are interpolated. A fresh RAE decoder gets a table that is made for `size`.
fn resized(blueprint: Blueprint, size: Resolution) -> Result<Blueprint> {
    let mut blueprint = blueprint.at_size(size)?;
    if !blueprint.has_decoder() {
        blueprint.architecture.fit_decoder_positions();
    }
    Ok(blueprint)
}
