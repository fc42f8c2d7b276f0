//! Everything that training changes, on the host.

use candle_core::Tensor;
use sconce_runtime::Result;
use sconce_runtime::parameters::Weights;

use crate::{LossScale, Optimizer};

/// A state to roll back to, or to save.
pub struct Snapshot {
    /// The steps taken.
    pub step: u64,
    /// The loss scale of the next step.
    pub loss_scale: LossScale,
    /// The model, and then any network that is trained beside it.
    pub networks: Vec<NetworkState>,
}

/// A network and its optimiser, in flat buffers that are laid out like its trained parameters.
pub struct NetworkState {
    /// The updates that it has had.
    pub updates: u64,
    /// The trained parameters.
    pub weights: Tensor,
    /// AdamW's first and second moments.
    pub moments: [Tensor; 2],
    /// The moving average of `weights`.
    pub average: Option<Tensor>,
    /// The frozen parameters, if training changes them without a gradient. They have their own layout.
    pub buffers: Option<Tensor>,
}

fn fetch(weights: &Weights, flat: &Tensor) -> Result<Tensor> {
    if flat.device().is_cpu() { Ok(flat.copy()?) } else { weights.site().to_host(flat) }
}

impl NetworkState {
    /// Copies a network that has had so many `updates`.
    pub fn of(weights: &Weights, optimizer: &Optimizer, updates: u64) -> Result<Self> {
        let [first, second] = &optimizer.moments;
        Ok(Self {
            updates,
            weights: fetch(weights, weights.trained())?,
            moments: [fetch(weights, first)?, fetch(weights, second)?],
            average: optimizer.average.as_ref().map(|average| fetch(weights, average)).transpose()?,
            buffers: None,
        })
    }

    /// Copies the frozen parameters too.
    pub fn with_buffers(self, weights: &Weights) -> Result<Self> {
        Ok(Self { buffers: Some(fetch(weights, weights.frozen())?), ..self })
    }

    /// Overwrites a network and its optimiser.
    pub fn restore(&self, weights: &Weights, optimizer: &Optimizer) -> Result<()> {
        let site = weights.site();
        site.overwrite_from_host(&self.weights, weights.trained())?;
        if let Some(copy) = weights.trained_copy() {
            site.copy(weights.trained(), copy)?;
        }
        for (stored, moment) in self.moments.iter().zip(&optimizer.moments) {
            site.overwrite_from_host(stored, moment)?;
        }
        if let Some(average) = &optimizer.average {
            // An average that the run did not have before starts at the weights.
            site.overwrite_from_host(self.average.as_ref().unwrap_or(&self.weights), average)?;
        }
        if let Some(buffers) = &self.buffers {
            site.overwrite_from_host(buffers, weights.frozen())?;
        }
        Ok(())
    }
}

impl Snapshot {
    /// Of the trained weights' bits.
    pub(crate) fn checksum(&self) -> Result<u32> {
        const PIECE: usize = 1 << 20;
        let mut hasher = crc32fast::Hasher::new();
        for NetworkState { weights, .. } in &self.networks {
            for start in (0..weights.elem_count()).step_by(PIECE) {
                let values = weights.narrow(0, start, PIECE.min(weights.elem_count() - start))?.to_vec1::<f32>()?;
                hasher.update(values.into_iter().map(f32::to_le_bytes).collect::<Vec<_>>().as_flattened());
            }
        }
        Ok(hasher.finalize())
    }
}
