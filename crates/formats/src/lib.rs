//! Files as other programs write them. This crate knows no model, and computes on no device.
//!
//! Users reach [`weights`] as `sconce::runtime::weights`, and `source` as `sconce::models::source`.
//!
//! | Feature | Adds |
//! |---|---|
//! | `checksums` | The SHA-256 of a file |
//! | `source` | A model's files, from a folder or the Hub's cache |
//! | `hub` | Downloads into that cache |

#[cfg(feature = "checksums")]
mod checksum;
pub mod gguf;
pub mod npy;
#[cfg(feature = "source")]
pub mod source;
pub mod staged;
pub mod text;
pub mod weights;

#[cfg(feature = "checksums")]
pub use checksum::sha256;
pub use sconce_error::{Error, ErrorKind, Result};
