//! How an image processor brings a picture to a model's size.

use sconce_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

use super::Resolution;
use super::architecture::MAX_SIDE;

/// The resize and the crop that a ViT-MAE's `preprocessor_config.json` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Framing {
    pub(super) resize: Option<Size>,
    pub(super) centre_crop: bool,
}

/// What a picture is resized to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
pub(super) enum Size {
    Exact { height: usize, width: usize },
    KeepingShape { shortest_edge: usize },
}

impl From<Resolution> for Size {
    fn from(Resolution { height, width }: Resolution) -> Self {
        Self::Exact { height, width }
    }
}

impl Framing {
    /// The framing that shows as much of a picture at the size `to` as this one does at `from`. `None` is a squash.
    pub(super) fn scaled(self, from: Resolution, to: Resolution) -> Option<Self> {
        let scale = |side: usize, from: usize, to: usize| side.saturating_mul(to) / from.max(1);
        let resize = match self.resize {
            _ if from == to => return Some(self),
            None => None,
            Some(_) if !self.centre_crop => return None,
            Some(Size::Exact { height, width }) => Some(Size::Exact {
                height: scale(height, from.height, to.height),
                width: scale(width, from.width, to.width),
            }),
            Some(Size::KeepingShape { shortest_edge }) => {
                let [from, to] = [from, to].map(|size| size.height.max(size.width));
                Some(Size::KeepingShape { shortest_edge: scale(shortest_edge, from, to) })
            }
        };
        Some(Self { resize, ..self })
    }
}

/// What `sconce-train` builds on.
#[doc(hidden)]
impl Framing {
    /// The width and height that a picture is resized to.
    pub fn resized(&self, width: usize, height: usize) -> [usize; 2] {
        match self.resize {
            None => [width, height],
            Some(Size::Exact { height, width }) => [width, height],
            Some(Size::KeepingShape { shortest_edge }) => {
                [width, height].map(|side| shortest_edge * side / width.min(height))
            }
        }
    }

    /// Whether the centre is then taken. If not, the resized picture must have the model's size.
    pub fn crops(&self) -> bool {
        self.centre_crop
    }

    pub fn check(&self) -> Result<()> {
        let sides = match self.resize {
            None => return Ok(()),
            Some(Size::Exact { height, width }) => [height, width],
            Some(Size::KeepingShape { shortest_edge }) => [shortest_edge; 2],
        };
        if sides.iter().all(|side| (1..=MAX_SIDE).contains(side)) {
            return Ok(());
        }
        Err(Error::input(format!("the preprocessor's `size` must be 1 to {MAX_SIDE} pixels, not {sides:?}")))
    }
}
