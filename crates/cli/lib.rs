//! Sconce.

pub use sconce_runtime as runtime;
