//! Images as rows of patches, and the reconstruction losses on them.

mod loss;
mod patchify;
pub(crate) mod reference;

pub use loss::{Distance, PatchLoss};
pub use patchify::{Patchify, bicubic_taps};

use crate::gpu::{Source, cuda_source};
use crate::{Error, Result};

const SOURCE: Source = cuda_source!("patches.cu");

/// The most channels that an image may have.
pub const MAX_CHANNELS: usize = 16;

/// A number for each channel, as `PerChannel` in the CUDA source holds them.
fn per_channel(values: &[f32]) -> Result<[f32; MAX_CHANNELS]> {
    if !(1..=MAX_CHANNELS).contains(&values.len()) {
        return Err(Error::input(format!("an image has 1 to {MAX_CHANNELS} channels, not {}", values.len())));
    }
    Ok(std::array::from_fn(|channel| values.get(channel).copied().unwrap_or_default()))
}
