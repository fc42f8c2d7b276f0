//! The tensors of a safetensors or PyTorch file, under transformers' names.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{DType, Device};
use sconce_runtime::ops::{Bytes, Format, Matrix};
use sconce_runtime::weights::{StoredType, TensorInfo, WeightFile};
use sconce_runtime::{Error, Result};

use super::{expect_shape, names};

pub(in crate::qwen3) struct Tensors {
    pub file: WeightFile,
    /// The stored name of each.
    names: HashMap<String, String>,
}

impl Tensors {
    pub fn new(file: WeightFile) -> Result<Self> {
        let stored: Vec<&str> = file.tensors().iter().map(|tensor| tensor.name.as_str()).collect();
        let names = names::resolve(&stored).map_err(|cause| Error::reading(file.path(), cause))?;
        Ok(Self { file, names })
    }

    /// With each tensor under the name that `rename` gives it.
    pub fn renamed(file: WeightFile, rename: impl Fn(&str) -> String) -> Result<Self> {
        let mut names = HashMap::new();
        for stored in file.tensors().iter().map(|tensor| &tensor.name) {
            if let Some(other) = names.insert(rename(stored), stored.clone()) {
                return Err(Error::reading(
                    file.path(),
                    format!("{other:?} and {stored:?} are two names for one tensor"),
                ));
            }
        }
        Ok(Self { file, names })
    }

    /// Every tensor's stored name in the file's order, with transformers' name if it is part of the model.
    pub fn names(&self) -> Vec<(&str, Option<&str>)> {
        let standard: HashMap<&str, &str> =
            self.names.iter().map(|(name, stored)| (stored.as_str(), name.as_str())).collect();
        let stored = self.file.tensors().iter().map(|tensor| tensor.name.as_str());
        stored.map(|stored| (stored, standard.get(stored).copied())).collect()
    }

    pub fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.file.info(self.names.get(name)?)
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.contains_key(name)
    }

    pub fn error(&self, cause: impl std::fmt::Display) -> Error {
        Error::reading(self.file.path(), cause)
    }

    fn stored_name(&self, name: &str) -> Result<&str> {
        let stored = self.names.get(name).map(String::as_str);
        stored.ok_or_else(|| self.error(format!("it has no tensor named {name}")))
    }

    pub fn shaped(&self, name: &str, shape: &[usize]) -> Result<&TensorInfo> {
        expect_shape(self.info(name), |info| &info.shape, name, shape).map_err(|cause| self.error(cause))
    }

    pub fn bytes(&self, name: &str) -> Result<Cow<'_, [u8]>> {
        self.file.bytes(self.stored_name(name)?)
    }

    pub fn floats(&self, name: &str) -> Result<Vec<f32>> {
        let tensor = self.file.load(self.stored_name(name)?, &Device::Cpu)?;
        Ok(tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
    }

    pub fn mapped(&self, name: &str) -> Result<Bytes> {
        Ok(match self.bytes(name)? {
            Cow::Borrowed(_) => Arc::new(Mapped(self.file.clone(), self.stored_name(name)?.into())),
            Cow::Owned(gathered) => Arc::new(gathered),
        })
    }

    /// An unquantised tensor of `shape`, as a matrix whose rows are its last dimension.
    pub fn matrix(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let format = match self.shaped(name, shape)?.dtype {
            StoredType::F32 => Format::F32,
            StoredType::BF16 => Format::Bf16,
            StoredType::F16 => Format::F16,
            other => {
                let error = self.error(format!("{name} is {other}, and must be f32, bf16 or f16"));
                return Err(error.advise("If it is quantised, config.json must say how, in quantization_config"));
            }
        };
        let (columns, outer) = shape.split_last().unwrap_or((&1, &[]));
        Matrix::new(format, [outer.iter().product(), *columns], self.mapped(name)?, Vec::new())
    }
}

/// A tensor that is stored row after row, with the file that keeps it mapped.
struct Mapped(WeightFile, String);

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        if let Ok(Cow::Borrowed(bytes)) = self.0.bytes(&self.1) { bytes } else { &[] }
    }
}
