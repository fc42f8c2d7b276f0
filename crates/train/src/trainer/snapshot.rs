//! A trainer's state, to and from the host.

use sconce_fit::{NetworkState, Snapshot};
use sconce_runtime::Result;
use sconce_runtime::parameters::Weights;

use super::Trainer;

impl Trainer {
    /// The discriminator's heads, if there is one.
    pub(crate) fn head_weights(&self) -> Option<&Weights> {
        self.adversary.as_ref().map(|adversary| adversary.network.weights())
    }

    /// The model, and then any discriminator, whose buffers are spectral normalisation's vectors.
    pub(crate) fn snapshot(&self) -> Result<Snapshot> {
        let mut networks = vec![NetworkState::of(&self.model.weights(), &self.optimizer, self.step)?];
        if let Some(adversary) = &self.adversary {
            let heads = adversary.network.weights();
            networks.push(NetworkState::of(heads, &adversary.optimizer, adversary.updates)?.with_buffers(heads)?);
        }
        Ok(Snapshot { step: self.step, loss_scale: self.loss_scale, networks })
    }

    /// A discriminator that `snapshot` lacks stays as it is, so a run can take one on when it is resumed.
    pub(crate) fn restore(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.model.update_weights(|weights| snapshot.networks[0].restore(weights, &self.optimizer))?;
        if let (Some(adversary), Some(state)) = (&mut self.adversary, snapshot.networks.get(1)) {
            state.restore(adversary.network.weights(), &adversary.optimizer)?;
            adversary.updates = state.updates;
        }
        self.step = snapshot.step;
        self.loss_scale = snapshot.loss_scale;
        Ok(())
    }
}
