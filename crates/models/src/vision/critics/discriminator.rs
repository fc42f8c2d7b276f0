//! RAE's discriminator: small trained heads on the features of a frozen DINO, behind DiffAug.

use candle_core::Tensor;
use sconce_runtime::ops::{Augmentation, Resample, Site, Tiling};
use sconce_runtime::{Error, Precision, Result, Runtime};

use super::backbone::Backbone;
use super::head::{Head, HeadSettings};
use super::pictures::{MINUS_ONE_TO_ONE, Pictures};
use super::spectral::{Scaled, unit};
use crate::source::Hub;
use crate::vision::architecture::IMAGENET;
use crate::vision::files::EncoderFile;
use crate::vision::{EncoderConfig, Stack};
use sconce_runtime::parameters::{Gradients, Layout, Weights};

/// Tells reconstructions from originals. None of it is guarded by itself.
pub struct Discriminator {
    backbone: Backbone,
    heads: Vec<Head>,
    /// The heads' parameters. The frozen ones are spectral normalisation's vectors.
    weights: Weights,
    exact: Site,
}

/// The heads' weights after spectral normalisation.
pub struct HeadWeights(Vec<[Scaled; 3]>);

/// Some pictures, and the loss on their logits.
pub struct Judgement<'a> {
    /// Reconstructions or originals.
    pub pictures: &'a Pictures,
    /// Whether they are first clamped and rounded to 8 bits, so that a reconstruction cannot be told by its precision.
    pub quantise: bool,
    /// One for each picture.
    pub augmentations: &'a [Augmentation],
    /// The heads' weights to judge them with.
    pub weights: &'a HeadWeights,
    /// Is shown every logit, and returns its gradient.
    pub grad: &'a mut dyn FnMut(f32) -> f32,
}

/// Fresh weights. Spectral normalisation's vectors start at a length of 1.
fn draw(runtime: &Runtime, layout: Layout, seed: u64) -> Result<Weights> {
    let site = runtime.unlisted_site("weights");
    Weights::new(site.clone(), layout, |spec| {
        let values = Tensor::new(spec.initial_values(seed), runtime.device())?;
        if spec.name.ends_with(".u") || spec.name.ends_with(".v") {
            unit(&site, &values.unsqueeze(0)?)
        } else {
            Ok(values)
        }
    })
}

impl Discriminator {
    /// Loads the DINO `backbone` from a file, a folder or a Hub id, and draws the heads from `seed`.
    pub fn open(runtime: &Runtime, backbone: &str, settings: &HeadSettings, seed: u64, hub: &Hub) -> Result<Self> {
        let mut file = EncoderFile::dino(backbone, hub)?;
        file.config.stack.epsilon = settings.epsilon;
        Self::new(
            runtime,
            Backbone::new(runtime, file.config.clone(), |layout| file.load(runtime, layout))?,
            settings,
            seed,
        )
    }

    /// On a ViT-S/8 with random weights, for benchmarks.
    pub fn random(runtime: &Runtime, settings: &HeadSettings, seed: u64) -> Result<Self> {
        let stack = Stack { width: 384, layers: 12, heads: 6, mlp: 1536, epsilon: 1e-6 };
        let mut config = EncoderConfig::mae(stack);
        config.patch = 8;
        Self::new(runtime, Backbone::new(runtime, config, |layout| draw(runtime, layout, seed))?, settings, seed)
    }

    fn new(runtime: &Runtime, backbone: Backbone, settings: &HeadSettings, seed: u64) -> Result<Self> {
        let (stack, tokens) = (backbone.config().stack, backbone.patches());
        if let Some(depth) = settings.depths.iter().find(|depth| **depth >= stack.layers) {
            return Err(Error::input(format!(
                "a head cannot be on block {depth}: the blocks are 0 to {}",
                stack.layers - 1
            )));
        } else if settings.kernel.is_multiple_of(2) || settings.kernel / 2 > tokens {
            return Err(Error::input(format!(
                "a head's kernel must be odd and fit {tokens} tokens, not {}",
                settings.kernel
            )));
        } else if let Some(groups) =
            settings.groups.filter(|groups| !stack.width.is_multiple_of(*groups) || stack.width / groups > 32)
        {
            return Err(Error::input(format!(
                "a width of {} does not make {groups} groups of up to 32 channels",
                stack.width
            )));
        }
        let depths = (0..stack.layers).filter(|depth| settings.depths.contains(depth));
        let (depths, mut layout) = (std::iter::once(stack.layers - 1).chain(depths), Layout::default());
        let heads = depths
            .enumerate()
            .map(|place| Head::new(runtime, &mut layout, place, [tokens, stack.width], settings))
            .collect();
        let weights = draw(runtime, layout, seed)?;
        Ok(Self { backbone, heads, weights, exact: runtime.site("discriminator.spectral_norm").pinned() })
    }

    /// The heads' parameters.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// One for each patch at each head.
    pub fn logits_per_picture(&self) -> usize {
        self.heads.len() * self.backbone.patches()
    }

    /// The weights for a pass that does not train the heads.
    pub fn settled_weights(&self) -> Result<HeadWeights> {
        self.head_weights(None, false)
    }

    /// The weights for a pass that trains them: one step of the power method on from `earlier`, or from the stored
    /// vectors. Nothing is stored until [`Self::keep_vectors`].
    pub fn next_weights(&self, earlier: Option<&HeadWeights>) -> Result<HeadWeights> {
        self.head_weights(earlier, true)
    }

    fn head_weights(&self, earlier: Option<&HeadWeights>, iterate: bool) -> Result<HeadWeights> {
        let of_head = |(index, head): (usize, &Head)| {
            let scale = |layer: usize| {
                let earlier = earlier.map(|earlier| &earlier.0[index][layer]);
                head.layers[layer].scale(&self.weights, &self.exact, earlier, iterate)
            };
            Ok([scale(0)?, scale(1)?, scale(2)?])
        };
        self.heads.iter().enumerate().map(of_head).collect::<Result<_>>().map(HeadWeights)
    }

    /// Stores the vectors of `weights`, for the power method to go on from.
    pub fn keep_vectors(&self, weights: &HeadWeights) -> Result<()> {
        let layers = self.heads.iter().flat_map(|head| &head.layers);
        layers.zip(weights.0.iter().flatten()).try_for_each(|(layer, scaled)| layer.keep_vectors(&self.weights, scaled))
    }

    /// The f32 gradient of the pictures. No weight gets one.
    pub fn picture_gradient(&self, judgement: Judgement) -> Result<Tensor> {
        self.weights.site().concatenate(&self.judge(judgement, None)?)
    }

    /// Writes or adds to the heads' `gradients`. The backward pass ends at the heads.
    pub fn head_gradients(&self, judgement: Judgement, gradients: &mut Gradients) -> Result<()> {
        self.judge(judgement, Some(gradients)).map(drop)
    }

    fn judge(&self, judgement: Judgement, mut gradients: Option<&mut Gradients>) -> Result<Vec<Tensor>> {
        let Judgement { pictures, quantise, mut augmentations, weights, grad } = judgement;
        if augmentations.len() != pictures.count() {
            return Err(Error::failed(format!(
                "{} pictures have {} augmentations",
                pictures.count(),
                augmentations.len()
            )));
        }
        let (site, size, plain) = (self.backbone.site(), pictures.size(), Tiling::pixels(pictures.size()));
        let depths: Vec<usize> = self.heads.iter().map(|head| head.depth).collect();
        let tokens = if site.runtime().device().is_cpu() { 1 << 11 } else { 1 << 15 };
        let mut results = Vec::new();
        for part in pictures.parts(tokens / self.backbone.patches())? {
            let changes = augmentations.split_off(..part.count()).unwrap_or_default();
            let to_pixels = Resample { quantise, ..part.conversion(plain, MINUS_ONE_TO_ONE) };
            let augmented =
                site.augment(&site.resample(&part.values, to_pixels, Precision::F32)?, size, changes, false)?;
            let to_patches =
                Pictures::new(&augmented, plain, MINUS_ONE_TO_ONE)?.conversion(self.backbone.tiling(), IMAGENET);
            let patches = site.resample(&augmented, to_patches, site.precision())?;
            let features = self.backbone.forward(&patches, &depths, gradients.is_none())?;

            let (mut logits, mut tapes) = (Vec::new(), Vec::new());
            for (head, scaled) in self.heads.iter().zip(&weights.0) {
                let (of_head, saved) =
                    head.forward(&self.weights, scaled, features.after(head.depth, head.sites()[0])?)?;
                logits.push(of_head);
                tapes.push(saved);
            }
            // All heads' at once, since the device idles while the host has them.
            let logits = site.concatenate(&logits)?;
            let grads = site.download(&logits)?.into_iter().map(&mut *grad).collect();
            let grads = site.upload(grads, logits.shape(), Precision::F32)?.chunk(self.heads.len(), 0)?;

            let mut feature_grads = Vec::new();
            for (((head, scaled), saved), grads) in self.heads.iter().zip(&weights.0).zip(tapes).zip(grads) {
                let first = head.sites()[0];
                let of_pointwise = head.backward((&self.weights, scaled), gradients.as_deref_mut(), &grads, &saved)?;
                if gradients.is_none() {
                    feature_grads.push((
                        head.depth,
                        first.linear_input_gradient(&of_pointwise, &scaled[0].weight, Precision::F32)?,
                    ));
                }
            }
            if gradients.is_none() {
                let of_augmented =
                    site.resample_backward(&self.backbone.backward(features, &feature_grads)?, to_patches)?;
                results.push(site.resample_backward(&site.augment(&of_augmented, size, changes, true)?, to_pixels)?);
            }
        }
        Ok(results)
    }
}
