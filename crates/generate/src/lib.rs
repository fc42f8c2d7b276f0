//! Text generation for Sconce: chat templates, sampling and batching.
//!
//! A [`Chat`] becomes text by the model's own [`ChatTemplate`], and text becomes tokens by its [`Tokenizer`]. Each
//! sequence then has a [`Sampler`] that picks tokens and a [`TextStream`] that turns them back into text. All of
//! them follow transformers, so a model behaves here as its authors tested it.

mod chat;
mod defaults;
mod prompts;
mod sampling;
mod stream;
#[cfg(test)]
mod testing;
mod tokenizer;

pub use chat::{Chat, ChatTemplate, Message};
pub use defaults::GenerationDefaults;
pub use prompts::{Prompt, read_prompts};
pub use sampling::{Choice, Sampler, Sampling};
pub use stream::TextStream;
pub use tokenizer::Tokenizer;
