//! Text generation for Sconce: chat templates, sampling and batching.
//!
//! ```no_run
//! use sconce_generate::{DEFAULT_MODEL, ModelFiles, Prompt};
//! use sconce_models::source::Hub;
//! use sconce_runtime::Runtime;
//!
//! let files = ModelFiles::open(DEFAULT_MODEL, &Hub::from_env())?;
//! let prompt = files.encode(&Prompt::Text("Why is the sky blue?".into()))?;
//! let model = files.load(&Runtime::options().open()?, None)?;
//! for token in model.generate(vec![prompt], &files.settings())? {
//!     print!("{}", token?.text);
//! }
//! # Ok::<(), sconce_runtime::Error>(())
//! ```
//!
//! A [`Chat`] becomes text by the model's own [`ChatTemplate`], and text becomes tokens by its [`Tokenizer`]. Each
//! sequence then has a [`Sampler`] that picks tokens and a [`TextStream`] that turns them back into text. All of
//! them follow transformers, so a model behaves here as its authors tested it.

mod bench;
mod chat;
mod conversation;
mod defaults;
mod examine;
mod generation;
mod model;
mod perplexity;
mod prompts;
mod sampling;
mod stream;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use bench::{Bench, Speed};
pub use chat::{Chat, ChatTemplate, Message};
pub use conversation::Conversation;
pub use defaults::GenerationDefaults;
pub use generation::{FinishReason, Generation, Output, Settings, Token};
pub use model::{DEFAULT_MODEL, LanguageModel, ModelFiles};
pub use perplexity::Perplexity;
pub use prompts::{Prompt, read_prompts};
pub use sampling::{Choice, Sampler, Sampling};
pub use stream::TextStream;
pub use tokenizer::Tokenizer;
