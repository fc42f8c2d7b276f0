//! A model's weights, wherever they are, under the names that transformers gives its modules.
//!
//! A matrix is a view of the mapped file, or is converted when it is loaded. So every name and shape is checked before any weight is read.

mod bitsandbytes;
mod folder;
mod fp8;
mod gguf;
mod names;
mod random;
mod tensors;
#[cfg(test)]
mod tests;
mod unread;
mod unused;
mod zero_point;

use std::path::Path;
use std::sync::Arc;

use sconce_runtime::Result;
use sconce_runtime::gguf::Gguf;
use sconce_runtime::ops::{Format, Matrix};

use self::folder::Folder;
pub(super) use self::names::without_wrappers;
pub(super) use self::tensors::Tensors;
pub(super) use self::unread::Unread;
use super::config::{gguf_notices, json_notices};
use super::{Adapter, Qwen3Config};
use crate::source::ModelSource;

/// A config and its weights, opened but not yet read.
#[derive(Clone)]
pub struct Checkpoint {
    config: Qwen3Config,
    store: Store,
    pub(super) adapter: Option<Adapter>,
    /// What the files state and the model does otherwise. Loading reports it.
    pub(super) notices: Vec<String>,
}

#[derive(Clone)]
enum Store {
    Folder(Arc<Folder>),
    Gguf(Arc<Gguf>),
    /// With the format of the blocks' linear layers.
    Random(Arc<random::Pool>, Format),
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
        Ok(Self { config, store: Store::Folder(Arc::new(folder)), adapter: None, notices })
    }

    /// Opens the model in a GGUF file, or in all the parts that it is one of.
    pub fn from_gguf(path: impl AsRef<Path>) -> Result<Self> {
        let file = Arc::new(Gguf::open(path)?);
        let (config, notices) = (Qwen3Config::from_gguf(&file)?, gguf_notices(&file));
        Ok(Self { config, store: Store::Gguf(file), adapter: None, notices })
    }

    /// Random bf16 weights, for timing.
    #[doc(hidden)]
    pub fn random(config: Qwen3Config, seed: u64) -> Self {
        Self::random_in(Format::Bf16, config, seed)
    }

    /// The same, with the blocks' linear layers in `format`.
    #[doc(hidden)]
    pub fn random_in(format: Format, config: Qwen3Config, seed: u64) -> Self {
        let store = Store::Random(Arc::new(random::Pool::new(&config, seed)), format);
        Self { config, store, adapter: None, notices: Vec::new() }
    }

    /// The model that `adapter` makes of this one. It takes the place of any earlier adapter.
    #[must_use]
    pub fn with_adapter(self, adapter: Adapter) -> Self {
        Self { adapter: Some(adapter), ..self }
    }

    /// The model's shape.
    pub fn config(&self) -> &Qwen3Config {
        &self.config
    }

    /// The weights of the linear layer or embedding `module`.
    pub(super) fn matrix(&self, module: &str, shape: [usize; 2]) -> Result<Unread> {
        match &self.store {
            Store::Folder(folder) => folder.matrix(module, shape),
            Store::Gguf(file) => gguf::matrix(file, module, shape).map(Unread::from),
            &Store::Random(_, format) if format != Format::Bf16 && module.ends_with("_proj") => {
                Ok(Unread::new(format, shape, move || Matrix::random(format, shape)))
            }
            Store::Random(pool, _) => pool.matrix(shape).map(Unread::from),
        }
    }

    /// The gains of the norm `module`.
    pub(super) fn gains(&self, module: &str, len: usize) -> Result<Vec<f32>> {
        match &self.store {
            Store::Folder(folder) => folder.gains(module, len),
            Store::Gguf(file) => gguf::gains(file, module, len),
            Store::Random(..) => Ok(vec![1.0; len]),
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
