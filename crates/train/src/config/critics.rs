//! The `[lpips]`, `[gan]` and `[discriminator]` tables: the losses that RAE adds to L1. And `[fid]`.

use sconce_models::source::Hub;
use sconce_models::vision::{HeadSettings, Lpips};
use sconce_runtime::{Result, Runtime};
use serde::{Deserialize, Serialize};

use super::{OptimizerConfig, Span, require, require_amount, require_span};

/// The `[lpips]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LpipsConfig {
    /// The factor on the LPIPS loss. 0 leaves it out.
    pub weight: f64,
    /// The time before it counts.
    pub start: Span,
    /// VGG16's weights: a file, a folder or a Hub id.
    pub vgg: String,
    /// LPIPS's five heads, likewise. The default is the released ones.
    pub heads: Option<String>,
}

impl Default for LpipsConfig {
    fn default() -> Self {
        Self { weight: 0.0, start: Span::Steps(0), vgg: Lpips::VGG16.into(), heads: None }
    }
}

impl LpipsConfig {
    pub(super) fn validate(&self) -> Result<()> {
        require_amount("lpips.weight", self.weight)?;
        require_span("lpips.start", Some(self.start))
    }

    pub(crate) fn open(&self, runtime: &Runtime, hub: &Hub) -> Result<Lpips> {
        match &self.heads {
            Some(heads) => Lpips::open(runtime, &self.vgg, heads, hub),
            None => Lpips::with_released_heads(runtime, &self.vgg, hub),
        }
        .map_err(|error| error.within("`[lpips]`"))
    }
}

/// The `[fid]` table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct FidConfig {
    /// Whether each validation takes rFID. It also does if `train.monitor` is `fid`.
    pub validate: bool,
    /// Inception's weights: a file, a folder or a Hub id. The default is the released ones.
    pub inception: Option<String>,
}

impl FidConfig {
    pub(super) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// The `[gan]` table: the decoder's adversarial loss.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct GanConfig {
    /// The factor on that loss, besides the adaptive one. With 0 there is no discriminator.
    pub weight: f64,
    /// The time before it counts.
    pub start: Span,
    /// The most that the adaptive weight can be.
    pub max_adaptive_weight: f64,
}

impl Default for GanConfig {
    fn default() -> Self {
        Self { weight: 0.0, start: Span::Steps(0), max_adaptive_weight: 1e4 }
    }
}

impl GanConfig {
    pub(super) fn validate(&self) -> Result<()> {
        require_amount("gan.weight", self.weight)?;
        require_amount("gan.max_adaptive_weight", self.max_adaptive_weight)?;
        require_span("gan.start", Some(self.start))
    }
}

/// What the discriminator pays for a logit that is `margin` on the right side of zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DiscriminatorLoss {
    /// `max(0, 1 - margin)`.
    Hinge,
    /// `log(1 + exp(-margin))`, which RAE calls vanilla.
    Softplus,
}

/// The `[discriminator]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DiscriminatorConfig {
    /// The frozen DINO: a file, a folder or a Hub id.
    pub backbone: String,
    /// The time before it is trained. The default is `gan.start`.
    pub start: Option<Span>,
    /// Its updates in each step.
    pub updates: u64,
    /// Its loss.
    pub loss: DiscriminatorLoss,
    /// The blocks, from 0, that have a head on their output. One more head is always on the last block's.
    pub depths: Vec<usize>,
    /// The tokens that a head's second convolution spans.
    pub kernel: usize,
    /// How many groups of channels a head normalises. The default is one for each channel.
    pub groups: Option<usize>,
    /// Added to the variance in every norm.
    pub epsilon: f64,
    /// Whether the heads' weights are divided by their largest singular value.
    pub spectral_norm: bool,
    /// The chance that a batch gets each of DiffAug's shift, colour change and cut-out.
    pub augment: f64,
    /// The cut-out's side, as a share of the picture's.
    pub cutout: f64,
    /// Its own AdamW. The schedule counts its updates.
    pub optimizer: OptimizerConfig,
}

impl Default for DiscriminatorConfig {
    fn default() -> Self {
        Self {
            backbone: "timm/vit_small_patch8_224.dino".into(),
            start: None,
            updates: 1,
            loss: DiscriminatorLoss::Hinge,
            depths: vec![2, 5, 8, 11],
            kernel: 9,
            groups: None,
            epsilon: 1e-6,
            spectral_norm: true,
            augment: 1.0,
            cutout: 0.0,
            optimizer: OptimizerConfig::default(),
        }
    }
}

impl DiscriminatorConfig {
    pub(super) fn validate(&self) -> Result<()> {
        let Self { updates, kernel, groups, epsilon, augment, cutout, .. } = *self;
        require("discriminator.updates", updates, (1..=1000).contains(&updates), "1 to 1,000")?;
        require("discriminator.kernel", kernel, kernel % 2 == 1, "odd")?;
        require("discriminator.groups", 0, groups != Some(0), "at least 1")?;
        require("discriminator.epsilon", epsilon, (1e-30..1.0).contains(&epsilon), "between 0 and 1")?;
        for (key, value) in [("augment", augment), ("cutout", cutout)] {
            require(&format!("discriminator.{key}"), value, (0.0..=1.0).contains(&value), "0 to 1")?;
        }
        require_span("discriminator.start", self.start)?;
        require("discriminator.optimizer.ema", self.optimizer.ema, self.optimizer.ema == 0.0, "0")?;
        self.optimizer.validate("discriminator.optimizer")
    }

    pub(crate) fn heads(&self) -> HeadSettings {
        let Self { kernel, groups, epsilon, spectral_norm, .. } = *self;
        HeadSettings { depths: self.depths.clone(), kernel, groups, epsilon, spectral_norm }
    }
}
