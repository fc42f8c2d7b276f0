//! Trains and evaluates ViT-MAE decoders and runs Qwen3 on candle, with the right answer on whatever machine it lands on.
//!
//! This crate is the `sconce` command, and one name for the crates beneath it. Work happens on a [`Runtime`], which
//! probes matrix products before they are used and steps around those that are faulty:
//!
//! ```
//! use sconce::candle::{DType, Module, Tensor};
//! use sconce::runtime::{Precision, protect::Linear};
//!
//! let broken = "dtype=bf16,kind=wrong,site=head".parse()?;
//! let runtime = sconce::Runtime::options().precision(Precision::Bf16).inject_fault(broken).open()?;
//! let ones = Tensor::ones((8, 8), DType::F32, runtime.device())?;
//! let y = Linear::new(&runtime, "head", ones.clone(), None).forward(&ones)?;
//! assert_eq!(y.mean_all()?.to_scalar::<f32>()?, 8.0);
//! assert_eq!(runtime.report().pinned, ["head"]);
//! # Ok::<(), sconce::Error>(())
//! ```
//!
//! The library never prints or exits. It reports through callbacks, and fails with an [`Error`] whose [`ErrorKind`] a
//! caller can match on.
//!
//! | Feature | Adds |
//! |---|---|
//! | none | [`nn`] and [`runtime`]: guarded layers, safe batches and weight files, for any candle model |
//! | `fit` | `fit`: the training loop, for any candle model |
//! | `train` | `models` and `train`: image models, their data, training and evaluation |
//! | `generate` | `models` and `generate`: Qwen3, chat templates, sampling and the engine |
//! | `serve` | `generate`, and `serve`: an OpenAI-compatible HTTP server |
//! | `hub` | Downloads from the Hugging Face Hub |
//! | `parquet` | Parquet files as image data |
//! | `cli`, the default | All of these, and the command |
//! | `cuda` | NVIDIA GPUs |
//! | `mpi` | Training on the CPUs of several processes, over Open MPI |

pub use candle_core as candle;
#[cfg(feature = "fit")]
#[doc(inline)]
pub use sconce_fit::autograd as fit;
#[cfg(feature = "generate")]
pub use sconce_generate as generate;
#[cfg(any(feature = "train", feature = "generate"))]
pub use sconce_models as models;
pub use sconce_runtime as runtime;
pub use sconce_runtime::{Error, ErrorKind, Result, Runtime, Supervisor, nn};
#[cfg(feature = "serve")]
pub use sconce_serve as serve;
#[cfg(feature = "train")]
pub use sconce_train as train;

/// The manual's programs, so that `cargo test` compiles them.
#[cfg(all(doctest, feature = "cli"))]
mod manual {
    #[doc = include_str!("../../docs/library.md")]
    struct Library;
    #[doc = include_str!("../../docs/own-models.md")]
    struct OwnModels;
    #[doc = include_str!("../../docs/qwen3.md")]
    struct Qwen3;
    #[doc = include_str!("../../docs/streaming.md")]
    struct Streaming;
    #[doc = include_str!("../../docs/training.md")]
    struct Training;
}
