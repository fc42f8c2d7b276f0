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
//!
//! An [`Engine`] takes requests at any time, from any thread. [`Generation`] and [`Conversation`] each drive one.

mod bench;
mod chat;
mod conversation;
mod defaults;
mod engine;
mod examine;
mod generation;
mod guide;
mod model;
mod output;
mod overrides;
mod perplexity;
mod prompts;
mod reply;
mod request;
mod sampling;
mod settings;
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
pub use engine::{Client, Engine, EngineOptions, Handle, Reply, Stats};
pub use generation::Generation;
pub use guide::Grammar;
pub use model::{DEFAULT_MODEL, LanguageModel, ModelFiles};
pub use output::{FinishReason, Output, Prefill, Scored, Token};
pub use overrides::Overrides;
pub use perplexity::Perplexity;
pub use prompts::{Prompt, read_prompts, read_requests, request_lines};
pub use reply::{Parts, ReplyParser, ToolCall};
pub use request::{Prepared, Request, RequestDefaults, ToolChoice};
use sampling::Sampler;
pub use sampling::Sampling;
pub use settings::Settings;
use stream::TextStream;
pub use tokenizer::Tokenizer;
