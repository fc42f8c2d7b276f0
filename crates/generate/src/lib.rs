//! Text generation for Sconce: chat templates, sampling and batching.
//!
//! ```
//! use sconce_generate::ModelFiles;
//! use sconce_models::source::Hub;
//! use sconce_runtime::Runtime;
//!
//! # let name = "../../tests/fixtures/qwen3/tied";
//! let files = ModelFiles::open(name, &Hub::from_env())?; // a Hub id, a folder or a GGUF file
//! let prompt = files.encode("Why is the sky blue?")?;
//! let mut settings = files.settings();
//! settings.max_tokens = 16;
//! let model = files.load(&Runtime::options().open()?, None)?;
//! for token in model.generate(vec![prompt], &settings)? {
//!     print!("{}", token?.text);
//! }
//! # Ok::<(), sconce_runtime::Error>(())
//! ```
//!
//! A [`Chat`] becomes text by the model's own [`ChatTemplate`], and text becomes tokens by its [`Tokenizer`]. Those and
//! the [`Sampling`] follow transformers, so a model behaves here as its authors tested it.

mod bench;
mod chat;
mod conversation;
mod defaults;
mod examine;
mod generation;
mod model;
mod overrides;
mod perplexity;
mod prompts;
mod request;
mod sampling;
mod stream;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod tokenizer;

#[doc(hidden)]
pub use bench::{Bench, Speed};
pub use chat::{Chat, ChatTemplate, Message};
pub use conversation::Conversation;
use defaults::GenerationDefaults;
pub use generation::{FinishReason, Generation, Output, Settings, Token};
pub use model::{DEFAULT_MODEL, LanguageModel, ModelFiles};
pub use overrides::Overrides;
pub use perplexity::Perplexity;
pub use prompts::{Prompt, read_prompts, read_requests};
pub use request::Request;
use sampling::Sampler;
pub use sampling::Sampling;
use stream::TextStream;
pub use tokenizer::Tokenizer;
