//! Which of an encoder's blocks make an RAE's latents.

use sconce_runtime::Result;
use serde::{Deserialize, Serialize};

use super::architecture::require;

/// How latents are read off a frozen encoder. The default is its last block's output, after the final norm.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Readout {
    /// The blocks, from 0, whose outputs each go through the final norm and are then averaged.
    pub layers_used: Vec<usize>,
    /// Whether the mean over the patches of the deepest of them is added, as RAEv2 does for DINOv3.
    pub add_spatial_mean: bool,
    /// The final norm's epsilon, if it is not the encoder's own.
    pub epsilon: Option<f64>,
}

impl Readout {
    pub(super) fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Whether it fits an encoder of so many `layers`.
    pub(super) fn check(&self, layers: usize) -> Result<()> {
        for (place, block) in self.layers_used.iter().enumerate() {
            require(*block < layers, || {
                format!("`layers_used` names block {block}, and the encoder's {layers} blocks are numbered from 0")
            })?;
            require(!self.layers_used[..place].contains(block), || format!("`layers_used` names block {block} twice"))?;
        }
        require(self.epsilon.is_none_or(|epsilon| epsilon > 0.0 && epsilon < 1.0), || {
            "the final norm's epsilon must be between 0 and 1".into()
        })
    }
}
