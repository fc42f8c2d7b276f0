//! What the writers of weight files share.

use std::collections::HashSet;
use std::io::Write;
use std::path::Path;

use candle_core::{Device, Tensor};

use crate::Result;
use crate::staged::{Existing, StagedFile, refused};
use crate::weights::{StoredType, TensorInfo};

/// A weight file on its way to the disk, and its length so far.
pub struct Output {
    file: StagedFile,
    written: u64,
}

impl Output {
    pub fn create(path: &Path, existing: Existing) -> Result<Self> {
        Ok(Self { file: StagedFile::beside(path, existing)?, written: 0 })
    }

    pub fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.written += bytes.len() as u64;
        self.file.write(|file| file.write_all(bytes))
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn commit(self) -> Result<()> {
        self.file.publish()
    }
}

/// Checks that `tensors` can be written to `path`, and describes them.
pub fn describe(path: &Path, tensors: &[(String, Tensor)]) -> Result<Vec<TensorInfo>> {
    let mut names = HashSet::new();
    let mut infos = Vec::with_capacity(tensors.len());
    for (name, tensor) in tensors {
        if !names.insert(name) {
            return Err(refused(path, format!("two tensors are named {name:?}")));
        }
        let unsupported = || refused(path, format!("{name}: the type {:?} is not supported", tensor.dtype()));
        let dtype = StoredType::from_candle(tensor.dtype()).ok_or_else(unsupported)?;
        infos.push(TensorInfo { name: name.clone(), dtype, shape: tensor.dims().to_vec(), saved_on: None });
    }
    Ok(infos)
}

/// Lends the row-major bytes of a tensor that [`describe`] accepted.
pub fn with_bytes(tensor: &Tensor, put: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
    if tensor.elem_count() == 0 {
        return put(&[]);
    }
    // candle downloads the whole allocation behind a view, and parameters are views of one large buffer.
    let host =
        if tensor.device().is_cpu() { tensor.clone() } else { tensor.force_contiguous()?.to_device(&Device::Cpu)? };
    put(&safetensors::View::data(&host))
}
