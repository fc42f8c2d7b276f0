//! Differentiable changes to a batch of RGB pictures, on their way from a decoder to the networks that judge it.

mod augment;
pub(crate) mod reference;
mod resample;

pub use augment::Augmentation;
pub use resample::{Resample, Tiling};

use crate::gpu::{Source, cuda_source};

const SOURCE: Source = cuda_source!("pictures.cu");
