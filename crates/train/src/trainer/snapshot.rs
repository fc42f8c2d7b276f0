//! Everything that training changes, on the host.

use std::time::{Duration, Instant};

use candle_core::Tensor;
use sconce_models::vision::Weights;
use sconce_runtime::Result;

use super::Trainer;
use crate::optimizer::{LossScale, Optimizer};

pub(crate) struct Snapshot {
    pub(crate) step: u64,
    pub(crate) loss_scale: LossScale,
    pub(crate) model: NetworkState,
    pub(crate) discriminator: Option<DiscriminatorState>,
    /// How long it took to make.
    pub(crate) cost: Duration,
}

/// Flat buffers, laid out like a network's trained parameters.
pub(crate) struct NetworkState {
    pub(crate) weights: Tensor,
    pub(crate) moments: [Tensor; 2],
    pub(crate) average: Option<Tensor>,
}

pub(crate) struct DiscriminatorState {
    pub(crate) updates: u64,
    pub(crate) heads: NetworkState,
    /// Spectral normalisation's, laid out like the heads' frozen parameters.
    pub(crate) vectors: Tensor,
}

fn fetch(weights: &Weights, flat: &Tensor) -> Result<Tensor> {
    if flat.device().is_cpu() { Ok(flat.copy()?) } else { weights.site().to_host(flat) }
}

impl NetworkState {
    fn of(weights: &Weights, Optimizer { moments: [first, second], average, .. }: &Optimizer) -> Result<Self> {
        Ok(Self {
            weights: fetch(weights, weights.trained())?,
            moments: [fetch(weights, first)?, fetch(weights, second)?],
            average: average.as_ref().map(|average| fetch(weights, average)).transpose()?,
        })
    }

    fn restore(&self, weights: &Weights, optimizer: &Optimizer) -> Result<()> {
        let put = |host: &Tensor, flat: &Tensor| weights.site().overwrite_from_host(host, flat);
        put(&self.weights, weights.trained())?;
        weights.trained_copy().map_or(Ok(()), |copy| weights.site().copy(weights.trained(), copy))?;
        self.moments.iter().zip(&optimizer.moments).try_for_each(|(host, flat)| put(host, flat))?;
        // An average that the run did not have before starts at the weights.
        optimizer.average.iter().try_for_each(|flat| put(self.average.as_ref().unwrap_or(&self.weights), flat))
    }
}

impl Snapshot {
    /// Of the trained weights' bits.
    pub(crate) fn checksum(&self) -> Result<u32> {
        const PIECE: usize = 1 << 20;
        let mut hasher = crc32fast::Hasher::new();
        for NetworkState { weights, .. } in self.discriminator.iter().map(|state| &state.heads).chain([&self.model]) {
            for start in (0..weights.elem_count()).step_by(PIECE) {
                let values = weights.narrow(0, start, PIECE.min(weights.elem_count() - start))?.to_vec1::<f32>()?;
                hasher.update(values.into_iter().map(f32::to_le_bytes).collect::<Vec<_>>().as_flattened());
            }
        }
        Ok(hasher.finalize())
    }
}

impl Trainer {
    /// The discriminator's heads, if there is one.
    pub(crate) fn head_weights(&self) -> Option<&Weights> {
        self.adversary.as_ref().map(|adversary| adversary.network.weights())
    }

    pub(crate) fn snapshot(&self) -> Result<Snapshot> {
        let start = Instant::now();
        let discriminator = self.adversary.as_ref().map(|adversary| -> Result<_> {
            let weights = adversary.network.weights();
            let (heads, vectors) =
                (NetworkState::of(weights, &adversary.optimizer)?, fetch(weights, weights.frozen())?);
            Ok(DiscriminatorState { updates: adversary.updates, heads, vectors })
        });
        Ok(Snapshot {
            step: self.step,
            loss_scale: self.loss_scale,
            model: NetworkState::of(self.model.weights(), &self.optimizer)?,
            discriminator: discriminator.transpose()?,
            cost: start.elapsed(),
        })
    }

    /// A discriminator that `snapshot` lacks stays as it is, so a run can take one on when it is resumed.
    pub(crate) fn restore(&mut self, snapshot: &Snapshot) -> Result<()> {
        snapshot.model.restore(self.model.weights(), &self.optimizer)?;
        if let (Some(adversary), Some(state)) = (&mut self.adversary, &snapshot.discriminator) {
            let weights = adversary.network.weights();
            state.heads.restore(weights, &adversary.optimizer)?;
            weights.site().overwrite_from_host(&state.vectors, weights.frozen())?;
            adversary.updates = state.updates;
        }
        (self.step, self.loss_scale) = (snapshot.step, snapshot.loss_scale);
        Ok(())
    }
}
