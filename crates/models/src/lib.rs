//! ViT-MAE, DINOv2, RAE decoders and Qwen3 over Sconce's guarded runtime.
//!
//! This crate cannot reach a kernel. Every layer holds its module path and does its arithmetic through the runtime, so
//! nothing here escapes the probe or a pin. The names that other programs give to tensors are kept out of the models,
//! in adapters.
#![forbid(unsafe_code)]

pub mod qwen3;
#[doc(hidden)]
pub mod spelling;
pub mod vision;

#[doc(inline)]
pub use sconce_formats::source;
