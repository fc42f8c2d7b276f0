//! A batch on the device: its pixels, and the indices that mask and arrange its tokens.
//!
//! All of it is uploaded before the first kernel, so a pass never waits for the host.

use candle_core::{Device, Tensor};
use sconce_runtime::{Error, Result, Rng};

use super::layers::Arrangement;
use super::{Architecture, Task};

/// An index that picks nothing.
const NOWHERE: u32 = u32::MAX;

/// The randomness of one image. It belongs to the image, so no result depends on how images are batched.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Noise {
    /// Draws ViT-MAE's mask, or the noise on RAE's features in training.
    Seeded(Rng),
    /// A number for each patch, of which ViT-MAE keeps the smallest. This is transformers' `noise` argument.
    Mask(Vec<f32>),
}

/// A batch, ready for [`Autoencoder::forward`](super::Autoencoder::forward).
pub struct Input {
    pub(super) batch: usize,
    /// u8 or f32, `[batch, height, width, channels]`.
    pub(super) images: Tensor,
    /// The patches that a masked encoder sees.
    pub(super) visible: Option<Tensor>,
    /// Whether each patch is hidden. Empty for RAE.
    pub(super) hidden: Vec<bool>,
    /// Each patch's share in its image's loss, if they differ.
    pub(super) loss_weights: Option<Tensor>,
    pub(super) encoder: Arrangement,
    /// The rows of the encoder's output that are patches.
    pub(super) encoder_patches: Tensor,
    /// What a frozen encoder makes of the patches, if that is known already.
    pub(super) features: Option<Tensor>,
    /// A deviation and a u32 seed for each image.
    pub(super) latent_noise: Option<(Tensor, Tensor)>,
    pub(super) decoder: Arrangement,
    /// The rows of the decoder's output that are patches, and the reverse.
    pub(super) decoder_patches: Tensor,
    pub(super) decoder_patches_at: Tensor,
}

impl Noise {
    /// The `count` patches of an image that stay visible. If all do, they keep their order.
    pub(super) fn choose_visible(&self, patches: usize, count: usize) -> Result<Vec<usize>> {
        let mut order: Vec<usize> = (0..patches).collect();
        match self {
            _ if count == patches => {}
            Self::Seeded(rng) => rng.named("mask").shuffle(&mut order),
            Self::Mask(values) if values.len() == patches => order.sort_by(|a, b| values[*a].total_cmp(&values[*b])),
            Self::Mask(values) => {
                return Err(Error::input(format!("mask noise has {} values for {patches} patches", values.len())));
            }
        }
        order.truncate(count);
        Ok(order)
    }
}

/// Where each of the first `count` indices occurs in `rows`, and where `count` itself does.
fn invert(rows: &[u32], count: usize) -> [Vec<u32>; 2] {
    let (mut found_at, mut next_at) = (vec![NOWHERE; count], Vec::new());
    for (position, &row) in rows.iter().enumerate() {
        match found_at.get_mut(row as usize) {
            Some(slot) => *slot = position as u32,
            None if row as usize == count => next_at.push(position as u32),
            None => {}
        }
    }
    [found_at, next_at]
}

/// Uploads index lists in one copy.
fn upload<const N: usize>(lists: [Vec<u32>; N], device: &Device) -> Result<[Tensor; N]> {
    let (all, mut start) = (Tensor::new(lists.concat(), device)?, 0);
    let mut views = std::array::from_fn(|_| all.clone());
    for (view, list) in views.iter_mut().zip(lists) {
        *view = all.narrow(0, start, list.len())?;
        start += list.len();
    }
    Ok(views)
}

impl Arrangement {
    /// `rows` count the `embedded` rows first, and then the learned tokens.
    fn new(rows: Vec<u32>, positions: Vec<u32>, embedded: usize, device: &Device) -> Result<Self> {
        let [embedded_at, token_at] = invert(&rows, embedded);
        let [rows, positions, embedded_at, token_at] = upload([rows, positions, embedded_at, token_at], device)?;
        Ok(Self { rows, positions, embedded_at, token_at })
    }

    /// So many learned `tokens` and then all `patches`, for each of `batch` images.
    pub(super) fn of_whole_images(batch: usize, tokens: usize, patches: usize, device: &Device) -> Result<Self> {
        let embedded = batch * patches;
        let mut rows = Vec::new();
        let mut positions = Vec::new();
        for image in 0..batch {
            rows.extend((0..tokens).map(|token| (embedded + token) as u32));
            positions.extend(token_positions(tokens));
            rows.extend((0..patches).map(|patch| (image * patches + patch) as u32));
            positions.extend(1..=patches as u32);
        }
        Self::new(rows, positions, embedded, device)
    }
}

/// The class token has the table's first row, and registers have none.
fn token_positions(tokens: usize) -> impl Iterator<Item = u32> {
    (0..tokens).map(|token| if token == 0 { 0 } else { NOWHERE })
}

impl Input {
    pub(super) fn new(architecture: &Architecture, images: Tensor, noise: &[Noise], training: bool) -> Result<Self> {
        let (batch, size, patches, seen) =
            (noise.len(), architecture.size(), architecture.patches(), architecture.visible_patches());
        let device = &images.device().clone();
        let format = architecture.pixel_format();
        if batch == 0 || images.dims() != [batch, size.height, size.width, format.channels()] {
            return Err(Error::input(format!(
                "expected {batch} {format} images of {size} pixels, not {:?}",
                images.dims()
            )));
        }
        let (masked, prefix) = (matches!(architecture.task, Task::Mae { .. }), architecture.encoder.learned_tokens());
        if batch * (prefix.max(1) + patches) >= NOWHERE as usize {
            return Err(Error::new(
                sconce_runtime::ErrorKind::LaunchLimit,
                format!("a batch of {batch} has too many tokens for 32-bit indices"),
            ));
        }
        // MAE's decoder takes the encoder's class token too, and RAE's has its own.
        let latents = if masked { 1 + seen } else { seen };
        let [mut visible, mut encoder_rows, mut encoder_positions, mut encoder_patches] =
            [(); 4].map(|()| Vec::with_capacity(batch * (prefix + seen)));
        let [mut decoder_positions, mut decoder_patches] = [(); 2].map(|()| Vec::with_capacity(batch * (1 + patches)));
        let (mut decoder_rows, mut hidden) =
            (vec![(batch * latents) as u32; batch * (1 + patches)], vec![true; batch * patches]);
        for (image, noise) in noise.iter().enumerate() {
            let chosen = noise.choose_visible(patches, seen)?;
            let sequence = &mut decoder_rows[image * (1 + patches)..];
            encoder_rows.extend((0..prefix).map(|token| (batch * seen + token) as u32));
            encoder_positions.extend(token_positions(prefix));
            if masked {
                sequence[0] = (image * latents) as u32;
            }
            for (rank, patch) in chosen.into_iter().enumerate() {
                visible.push((image * patches + patch) as u32);
                hidden[image * patches + patch] = false;
                encoder_patches.push(encoder_rows.len() as u32);
                encoder_rows.push((image * seen + rank) as u32);
                encoder_positions.push(1 + patch as u32);
                sequence[1 + patch] = ((image + 1) * latents - seen + rank) as u32;
            }
            decoder_positions.extend(0..=patches as u32);
            decoder_patches.extend((1..=patches).map(|row| (image * (1 + patches) + row) as u32));
        }

        let [decoder_patches_at, _] = invert(&decoder_patches, decoder_rows.len());
        let [visible, encoder_patches, decoder_patches, decoder_patches_at] =
            upload([visible, encoder_patches, decoder_patches, decoder_patches_at], device)?;
        let share = patches as f32 / (patches - seen).max(1) as f32;
        let loss_weights =
            masked.then(|| Tensor::from_iter(hidden.iter().map(|hidden| if *hidden { share } else { 0.0 }), device));
        Ok(Self {
            batch,
            visible: masked.then_some(visible),
            loss_weights: loss_weights.transpose()?,
            hidden: if masked { hidden } else { Vec::new() },
            encoder: Arrangement::new(encoder_rows, encoder_positions, batch * seen, device)?,
            encoder_patches,
            features: None,
            latent_noise: latent_noise(architecture, device, noise, training)?,
            decoder: Arrangement::new(decoder_rows, decoder_positions, batch * latents, device)?,
            decoder_patches,
            decoder_patches_at,
            images,
        })
    }

    /// The number of images.
    pub fn batch(&self) -> usize {
        self.batch
    }

    /// Spares an RAE's encoder its pass. `features` are those of `Autoencoder::frozen_features`.
    #[doc(hidden)]
    pub fn with_features(self, features: Option<Tensor>) -> Self {
        Self { features, ..self }
    }
}

fn latent_noise(
    architecture: &Architecture,
    device: &Device,
    noise: &[Noise],
    training: bool,
) -> Result<Option<(Tensor, Tensor)>> {
    let Task::Rae { noise: largest, .. } = architecture.task else { return Ok(None) };
    let draw = |noise: &Noise| match noise {
        Noise::Seeded(rng) => {
            let mut rng = rng.named("latent");
            Ok(((largest * rng.uniform()) as f32, rng.bits() as u32))
        }
        Noise::Mask(_) => Err(Error::input("an RAE decoder masks nothing, so it takes no mask noise")),
    };
    let (deviations, seeds): (Vec<f32>, Vec<u32>) = noise.iter().map(draw).collect::<Result<_>>()?;
    Ok(if training && largest > 0.0 {
        Some((Tensor::new(deviations, device)?, Tensor::new(seeds, device)?))
    } else {
        None
    })
}
