//! Between flat buffers and the named tensors of a checkpoint's files.

use candle_core::{Device, Tensor};
use sconce_runtime::parameters::Weights;
use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, Result};

use crate::NetworkState;

/// Tensors with their names.
pub type Named = Vec<(String, Tensor)>;

const MOMENTS: [&str; 2] = ["first_moment", "second_moment"];

impl NetworkState {
    /// The parameters of the network `like`, frozen ones too, with their average.
    pub fn named_weights(&self, like: &Weights) -> Result<Named> {
        let frozen = match &self.buffers {
            Some(buffers) => like.split_frozen(buffers)?,
            None => like.frozen_on_host()?,
        };
        let mut named = grouped("model", like.split(&self.weights)?);
        named.extend(grouped("model", frozen));
        if let Some(average) = &self.average {
            named.extend(grouped("ema", like.split(average)?));
        }
        Ok(named)
    }

    /// AdamW's moments, under the names of the network `like`.
    pub fn named_moments(&self, like: &Weights) -> Result<Named> {
        let mut named = Vec::new();
        for (group, moment) in MOMENTS.into_iter().zip(&self.moments) {
            named.extend(grouped(group, like.split(moment)?));
        }
        Ok(named)
    }

    /// Reads the trained parameters of the network `like` from one file, and their moments from another.
    pub fn read(like: &Weights, weights: &WeightFile, moments: &WeightFile, updates: u64) -> Result<Self> {
        Ok(Self {
            updates,
            weights: gather_trained(weights, "model", like)?,
            moments: [gather_trained(moments, MOMENTS[0], like)?, gather_trained(moments, MOMENTS[1], like)?],
            average: None,
            buffers: None,
        })
    }

    /// Reads the moving average too.
    pub fn read_average(self, like: &Weights, file: &WeightFile) -> Result<Self> {
        Ok(Self { average: Some(gather_trained(file, "ema", like)?), ..self })
    }

    /// Reads the frozen parameters too.
    pub fn read_buffers(self, like: &Weights, file: &WeightFile) -> Result<Self> {
        Ok(Self { buffers: Some(gather(file, "model", like.frozen(), |flat| like.split_frozen(flat))?), ..self })
    }
}

fn gather_trained(file: &WeightFile, group: &str, like: &Weights) -> Result<Tensor> {
    gather(file, group, like.trained(), |flat| like.split(flat))
}

/// A host buffer shaped `like` another, with the parts that `split` names read from `group` in `file`.
fn gather(file: &WeightFile, group: &str, like: &Tensor, split: impl Fn(&Tensor) -> Result<Named>) -> Result<Tensor> {
    let flat = Tensor::zeros(like.shape(), candle_core::DType::F32, &Device::Cpu)?;
    for (name, part) in split(&flat)? {
        let stored = file.load(&format!("{group}.{name}"), &Device::Cpu)?;
        if stored.dims() != part.dims() {
            return Err(Error::reading(
                file.path(),
                format!("{name} has shape {:?}, not {:?}", stored.dims(), part.dims()),
            ));
        }
        part.flatten_all()?.slice_set(&stored.flatten_all()?, 0, 0)?;
    }
    Ok(flat)
}

fn grouped(group: &str, tensors: Named) -> Named {
    tensors.into_iter().map(|(name, tensor)| (format!("{group}.{name}"), tensor)).collect()
}
