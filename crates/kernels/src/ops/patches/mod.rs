//! Images as rows of patches, and the reconstruction losses on them.

mod loss;
mod patchify;
pub(crate) mod reference;

pub use loss::{Distance, PatchLoss};
pub use patchify::{Patchify, bicubic_taps};

use crate::gpu::{Source, cuda_source};

const SOURCE: Source = cuda_source!("patches.cu");
