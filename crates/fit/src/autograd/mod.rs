//! Trains any candle model: you give variables, data, and the loss of a batch.
//!
//! ```
//! use candle_core::{Device, Module, Tensor};
//! use sconce_fit::autograd::{Config, Fit};
//! use sconce_runtime::{Runtime, nn};
//!
//! # let folder = tempfile::tempdir()?;
//! let variables = nn::Variables::new(&Runtime::options().open()?, 0);
//! let model = nn::linear(1, 1, variables.builder().pp("line"))?;
//! let x = Tensor::arange(-8f32, 8.0, &Device::Cpu)?.unsqueeze(1)?;
//! let data = (x.clone(), x.affine(0.5, 1.0)?);
//!
//! let config = Config::from_toml("train = { steps = 200, batch = 8 }\noptimizer.lr = 0.05")?;
//! let summary = Fit::new(&variables, config, folder.path())
//!     .validate_regression(&data, |(x, y)| Ok((model.forward(x)?, y.clone())))
//!     .train(&data, |(x, y)| (model.forward(x)? - y)?.sqr()?.mean_all())?;
//! assert!(summary.validation.and_then(|figures| figures.r2) > Some(0.99));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod config;
mod data;
mod fit;
mod order;
mod parameters;
mod progress;
mod set_up;
mod task;
mod validation;

pub use config::Config;
pub use data::Data;
pub use fit::Fit;
pub use progress::{Progress, Step, Summary, Validation};

pub use crate::Ranks;
pub use crate::settings::{OptimizerConfig, Schedule, Span, TrainConfig};
