//! Two kinds of image decoder over one ViT block: ViT-MAE's, which fills in masked patches, and RAE's, which rebuilds
//! a whole image from a frozen encoder's features.
//!
//! candle's autograd is many times slower than PyTorch's on these models and drops some gradients silently, so each layer
//! has its backward pass written beside its forward pass. A ViT is a chain, so the tape is a list.
//!
//! ```
//! use sconce_models::source::Hub;
//! use sconce_models::vision::{Blueprint, Noise};
//! use sconce_runtime::{Rng, Runtime};
//!
//! # let name = "../../tests/fixtures/vision/mae";
//! let model = Blueprint::open(name, &Hub::from_env())?.load(&Runtime::options().open()?)?;
//! let grey = vec![128; model.image_size() * model.image_size() * 3];
//! let result = model.reconstruct(&grey, &[Noise::Seeded(Rng::new(0))])?;
//! assert_eq!(result[0].pixels.len(), grey.len());
//! # Ok::<(), sconce_runtime::Error>(())
//! ```

mod architecture;
mod autoencoder;
mod block;
mod critics;
mod decoder;
mod dinov2;
mod encoder;
mod encoder_config;
mod encoding;
mod family;
mod files;
mod framing;
mod inception;
mod input;
mod latents;
mod layers;
mod pictures;
mod pixels;
mod positions;
mod readout;
mod transformer;

pub use architecture::{Architecture, Stack, Task};
pub use autoencoder::{Autoencoder, Trainable};
#[doc(hidden)]
pub use autoencoder::{Prediction, Tape};
pub use critics::Lpips;
#[doc(hidden)]
pub use critics::{Discriminator, HeadSettings, HeadWeights, Judgement, Pictures};
pub use dinov2::Dinov2;
pub use encoder_config::{Activation, EncoderConfig};
pub use encoding::Pooling;
pub use family::Family;
#[doc(hidden)]
pub use files::EncoderOnly;
pub use files::{Blueprint, Origin, WeightSet};
pub use framing::Framing;
pub use inception::Inception;
#[doc(hidden)]
pub use input::Input;
pub use input::Noise;
pub use pictures::Reconstruction;
pub use pixels::{PixelFormat, Resolution, Window};
pub use readout::Readout;
#[doc(hidden)]
pub use transformer::Keep;
