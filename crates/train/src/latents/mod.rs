//! Latents on disk: the folder that [`Evaluator::encode`](crate::Evaluator::encode) writes, and what
//! [`Evaluator::decode`](crate::Evaluator::decode) reads.
//!
//! The folder has safetensors shards that sort in the data's order, `index.jsonl` with a line for each row, and
//! `encoding.json`, which says how they were made. The index is written last, so a folder that has one is whole.

mod folder;
mod reader;
mod shard;

pub(crate) use folder::{Encoding, LatentFolder};
pub use reader::Latents;
pub(crate) use shard::{Contents, Row, Rows};
