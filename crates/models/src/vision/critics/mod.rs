//! The networks that judge a reconstruction: LPIPS, and a discriminator on a frozen DINO.
//!
//! Both take a few pictures at a time and go backward at once, so their memory does not grow with the batch, and what
//! they return is the pictures' gradient.

mod backbone;
mod discriminator;
mod head;
mod lpips;
mod pictures;
mod spectral;

pub use discriminator::{Discriminator, HeadWeights, Judgement};
pub use head::HeadSettings;
pub use lpips::Lpips;
pub use pictures::Pictures;
