//! Sconce's runtime: it finds out what computes correctly on this machine, and keeps a job on that.
//!
//! Every matrix product goes through one private dispatch, labelled with its module's path. A route is used for a shape
//! only after a probe has checked its values there. When one fails, that module alone steps down a ladder: another
//! route in the same type, TF32, true f32, the CPU, an error. A [`Guard`] catches what goes wrong later and redoes the work.
//!
//! ```
//! use sconce_runtime::{Precision, Runtime};
//!
//! let broken = "dtype=bf16,kind=wrong".parse()?;
//! let runtime = Runtime::options().precision(Precision::Bf16).inject_fault(broken).open()?;
//! assert_eq!(runtime.precision(), Precision::F32);
//! assert_eq!(runtime.report().fallbacks[0].to, "f32");
//! # Ok::<(), sconce_runtime::Error>(())
//! ```
//!
//! Every failure is an [`Error`], whose [`ErrorKind`] says what a caller can do about it.
//!
//! ```
//! use sconce_runtime::{ErrorKind, Runtime};
//!
//! let broken = "dtype=all,kind=nan".parse()?;
//! let error = Runtime::options().inject_fault(broken).open().unwrap_err();
//! assert_eq!(error.kind(), ErrorKind::NoSafeRoute);
//! # Ok::<(), sconce_runtime::Error>(())
//! ```
//!
//! This crate knows no model. [`nn`], [`protect`] and [`stream`] serve models written in ordinary candle, and [`weights`] and
//! [`placement`] open their checkpoints on any machine.

mod diagnosis;
mod dispatch;
pub mod doctor;
mod drift;
mod fault;
mod glob;
mod guard;
mod libraries;
pub mod nn;
#[doc(hidden)]
pub mod ops;
mod options;
#[doc(hidden)]
pub mod parameters;
mod pass;
pub mod placement;
mod policy;
mod probe;
pub mod protect;
mod report;
mod runtime;
pub mod sanitize;
mod site;
mod start_up;
pub mod stream;
#[doc(hidden)]
pub mod supervised;
#[doc(hidden)]
pub mod supervisor;
mod sync;
mod unchecked;

pub use drift::Drift;
pub use fault::Fault;
pub use guard::Guard;
pub use options::{AttentionMode, RuntimeOptions};
pub use probe::serve_probes;
pub use report::{Fallback, Report};
pub use runtime::Runtime;
pub use sconce_error::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use sconce_formats::gguf;
#[doc(inline)]
pub use sconce_formats::weights;
pub use sconce_kernels::ops::gemm::Route;
pub use sconce_kernels::{Precision, Rng, Simd};
#[doc(inline)]
pub use supervisor::Supervisor;
