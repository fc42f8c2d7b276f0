//! A model's weights, wherever they are, under the names that transformers gives its modules.
//!
//! A matrix is a view of the mapped file. So every name and shape is checked before any weight is read.

mod bitsandbytes;
mod folder;
mod gguf;
mod names;
mod random;
mod tensors;
#[cfg(test)]
mod tests;
mod unused;

use std::path::Path;
use std::sync::Arc;

use sconce_runtime::Result;
use sconce_runtime::gguf::Gguf;
use sconce_runtime::ops::Matrix;

use self::folder::Folder;
use super::Qwen3Config;
use super::config::{gguf_notices, json_notices};
use crate::source::ModelSource;

/// A config and its weights, opened but not yet read.
#[derive(Clone)]
pub struct Checkpoint {
    config: Qwen3Config,
    store: Store,
    /// What the files state and the model does otherwise. Loading reports it.
    pub(super) notices: Vec<String>,
}

#[derive(Clone)]
enum Store {
    Folder(Arc<Folder>),
    Gguf(Arc<Gguf>),
    Random(Arc<random::Pool>),
}

impl Checkpoint {
    /// Opens a Hub folder, downloading what is missing.
    ///
    /// The stored tensors have the last word on whether the head is tied, so [`Self::config`] may differ from the file.
    pub fn from_source(source: &ModelSource) -> Result<Self> {
        let mut config = Qwen3Config::from_source(source)?;
        let json = source.json("config.json")?;
        let folder = Folder::open(source, &json, &config)?;
        let (is_tied, notice) = folder.is_tied(json["tie_word_embeddings"].as_bool())?;
        config.tie_word_embeddings = is_tied;
        let mut notices = json_notices(&json, &config);
        notices.extend(notice);
        Ok(Self { config, store: Store::Folder(Arc::new(folder)), notices })
    }

    /// Opens the model in a GGUF file.
    pub fn from_gguf(path: impl AsRef<Path>) -> Result<Self> {
        let file = Arc::new(Gguf::open(path)?);
        Ok(Self { config: Qwen3Config::from_gguf(&file)?, notices: gguf_notices(&file), store: Store::Gguf(file) })
    }

    /// Random bf16 weights, for timing.
    #[doc(hidden)]
    pub fn random(config: Qwen3Config, seed: u64) -> Self {
        Self { store: Store::Random(Arc::new(random::Pool::new(&config, seed))), config, notices: Vec::new() }
    }

    /// The model's shape.
    pub fn config(&self) -> &Qwen3Config {
        &self.config
    }

    /// The weights of the linear layer or embedding `module`.
    pub(super) fn matrix(&self, module: &str, shape: [usize; 2]) -> Result<Matrix> {
        match &self.store {
            Store::Folder(folder) => folder.matrix(module, shape),
            Store::Gguf(file) => gguf::matrix(file, module, shape),
            Store::Random(pool) => pool.matrix(shape),
        }
    }

    /// The gains of the norm `module`.
    pub(super) fn gains(&self, module: &str, len: usize) -> Result<Vec<f32>> {
        match &self.store {
            Store::Folder(folder) => folder.gains(module, len),
            Store::Gguf(file) => gguf::gains(file, module, len),
            Store::Random(_) => Ok(vec![1.0; len]),
        }
    }
}

fn expect_shape<T>(found: Option<T>, shape_of: fn(&T) -> &[usize], name: &str, shape: &[usize]) -> Result<T, String> {
    let found = found.ok_or_else(|| format!("it has no tensor named {name}. Check that it is the whole model"))?;
    match shape_of(&found) {
        stored if stored == shape => Ok(found),
        stored => Err(format!("{name} has the shape {stored:?}, and the model's config asks for {shape:?}")),
    }
}
