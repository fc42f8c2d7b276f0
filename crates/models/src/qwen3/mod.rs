//! Qwen3, dense and mixture-of-experts, and Llama, which is Qwen3 without the norm on queries and keys.
//!
//! Every way of describing a model ends in one checked [`Qwen3Config`]. A setting that would change the result and
//! is not implemented is refused there by name, so the model itself has no cases to reject.

mod config;
mod rope;

pub use config::{MoeConfig, Qwen3Config};
pub use rope::Rope;
