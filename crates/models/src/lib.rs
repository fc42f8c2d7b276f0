//! ViT-MAE, DINOv2, RAE decoders and Qwen3 over the guarded runtime.
#![forbid(unsafe_code)]

pub mod qwen3;
pub mod source;
