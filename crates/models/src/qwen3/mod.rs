//! Qwen3, dense and mixture-of-experts, and Llama, which is Qwen3 without the norm on queries and keys.
//!
//! Every way of describing a model ends in one checked [`Qwen3Config`]. A setting that would change the result and
//! is not implemented is refused there by name, so the model itself has no cases to reject.
//!
//! A [`Checkpoint`] loads into a [`Qwen3`], which holds no state. A [`Session`] feeds it tokens, and each sequence has a
//! [`Cache`]. For text in and text out, use `sconce-generate`.
//!
//! ```
//! use sconce_models::qwen3::{Cache, Checkpoint, Feed, Qwen3};
//! use sconce_runtime::Runtime;
//!
//! # let path = "../../tests/fixtures/qwen3/q8_0.gguf";
//! let model = Qwen3::load(&Runtime::options().open()?, &Checkpoint::from_gguf(path)?, None)?;
//! let (mut session, mut cache) = (model.session(), Cache::default());
//! let logits = session.advance(&mut [Feed { cache: &mut cache, tokens: &[3, 14, 15] }], true)?.row(0)?;
//! assert_eq!(logits.len(), model.config().vocab_size);
//! # Ok::<(), sconce_runtime::Error>(())
//! ```

mod adapter;
mod cache;
mod checkpoint;
mod config;
mod experts;
mod linear;
mod logits;
mod model;
mod rope;
mod session;

pub use adapter::Adapter;
pub use cache::{Cache, PagedCache};
pub use checkpoint::Checkpoint;
pub use config::{MoeConfig, Qwen3Config};
pub use linear::Quantisation;
pub use logits::Logits;
pub use model::Qwen3;
use rope::Rope;
pub use session::{Feed, PagedFeed, Session};
