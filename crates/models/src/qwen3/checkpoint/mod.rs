//! A model's weights, wherever they are, under the names that transformers gives its modules.
//!
//! A matrix is a view of the mapped file. So every name and shape is checked before any weight is read.

mod bitsandbytes;
mod gguf;
mod random;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use candle_core::{DType, Device};
use sconce_runtime::gguf::Gguf;
use sconce_runtime::ops::{Bytes, Format, Matrix};
use sconce_runtime::weights::{StoredType, TensorInfo, WeightFile};
use sconce_runtime::{Error, Result};

use super::Qwen3Config;
use crate::source::ModelSource;

/// A config and its weights, opened but not yet read.
#[derive(Clone)]
pub struct Checkpoint {
    config: Qwen3Config,
    store: Store,
}

#[derive(Clone)]
enum Store {
    Files(WeightFile),
    Gguf(Arc<Gguf>),
    Random(Arc<random::Pool>),
}

impl Checkpoint {
    /// Opens a Hub folder, downloading what is missing.
    pub fn from_source(source: &ModelSource) -> Result<Self> {
        Ok(Self { config: Qwen3Config::from_source(source)?, store: Store::Files(source.weights()?) })
    }

    /// Opens the model in a GGUF file.
    pub fn from_gguf(path: impl AsRef<Path>) -> Result<Self> {
        let file = Arc::new(Gguf::open(path)?);
        Ok(Self { config: Qwen3Config::from_gguf(&file)?, store: Store::Gguf(file) })
    }

    /// Random bf16 weights, for timing.
    #[doc(hidden)]
    pub fn random(config: Qwen3Config, seed: u64) -> Self {
        Self { store: Store::Random(Arc::new(random::Pool::new(&config, seed))), config }
    }

    /// The model's shape.
    pub fn config(&self) -> &Qwen3Config {
        &self.config
    }

    /// The weights of the linear layer or embedding `module`.
    pub(super) fn matrix(&self, module: &str, shape: [usize; 2]) -> Result<Matrix> {
        match &self.store {
            Store::Files(file) => match bitsandbytes::matrix(file, module, shape)? {
                Some(quantised) => Ok(quantised),
                None => plain(file, &format!("{module}.weight"), shape),
            },
            Store::Gguf(file) => gguf::matrix(file, module, shape),
            Store::Random(pool) => pool.matrix(shape),
        }
    }

    /// The gains of the norm `module`.
    pub(super) fn gains(&self, module: &str, len: usize) -> Result<Vec<f32>> {
        match &self.store {
            Store::Files(file) => {
                let name = format!("{module}.weight");
                shaped(file, &name, &[len]).and_then(|_| floats(file, &name))
            }
            Store::Gguf(file) => gguf::gains(file, module, len),
            Store::Random(_) => Ok(vec![1.0; len]),
        }
    }
}

fn plain(file: &WeightFile, name: &str, shape: [usize; 2]) -> Result<Matrix> {
    let format = match shaped(file, name, &shape)?.dtype {
        StoredType::F32 => Format::F32,
        StoredType::BF16 => Format::Bf16,
        StoredType::F16 => Format::F16,
        other => return Err(Error::reading(file.path(), format!("{name} is {other}, and must be f32, bf16 or f16"))),
    };
    Matrix::new(format, shape, mapped(file, name)?, Vec::new())
}

fn shaped<'a>(file: &'a WeightFile, name: &str, shape: &[usize]) -> Result<&'a TensorInfo> {
    expect_shape(file.info(name), |info| &info.shape, name, shape).map_err(|cause| Error::reading(file.path(), cause))
}

fn expect_shape<T>(found: Option<T>, shape_of: fn(&T) -> &[usize], name: &str, shape: &[usize]) -> Result<T, String> {
    let found = found.ok_or_else(|| format!("it has no tensor named {name}. Check that it is the whole model"))?;
    match shape_of(&found) {
        stored if stored == shape => Ok(found),
        stored => Err(format!("{name} has the shape {stored:?}, and the model's config asks for {shape:?}")),
    }
}

fn floats(file: &WeightFile, name: &str) -> Result<Vec<f32>> {
    Ok(file.load(name, &Device::Cpu)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
}

/// A tensor that is stored row after row, with the file that keeps it mapped.
struct Mapped(WeightFile, String);

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        if let Ok(Cow::Borrowed(bytes)) = self.0.bytes(&self.1) { bytes } else { &[] }
    }
}

fn mapped(file: &WeightFile, name: &str) -> Result<Bytes> {
    Ok(match file.bytes(name)? {
        Cow::Borrowed(_) => Arc::new(Mapped(file.clone(), name.into())),
        Cow::Owned(gathered) => Arc::new(gathered),
    })
}
