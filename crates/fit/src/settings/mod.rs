//! The tables of a config that every task has. Checkpoints store these types, so their fields only grow.

mod optimizer;
mod span;
mod train;

pub use optimizer::{OptimizerConfig, Schedule};
use sconce_runtime::{Error, Result};
pub use span::{Span, Timeline};
pub(crate) use train::LOSS;
pub use train::TrainConfig;

/// Fails unless the `value` of `key` is as `wanted`.
pub fn require(key: &str, value: impl std::fmt::Debug, holds: bool, wanted: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::input(format!("`{key}` is {value:?}, and must be {wanted}"))) }
}

/// Fails on a value that is negative or not finite.
pub fn require_amount(key: &str, value: f64) -> Result<()> {
    require(key, value, (0.0..1e30).contains(&value), "a finite number, 0 or more")
}

/// Fails on a span that is out of range.
pub fn require_span(key: &str, span: Option<Span>) -> Result<()> {
    span.map_or(Ok(()), |span| require(key, span, span.is_valid(), "finite and 0 or more, with a share below 1"))
}
