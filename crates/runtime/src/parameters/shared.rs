//! Weights that one thread may train while others read them.

use std::sync::{Arc, Mutex};

use super::Weights;
use crate::Result;
use crate::sync::lock;

/// The present weights of a model and all its clones.
///
/// Memory that a reader may hold is never written. While there are clones, an update is made to a copy, which then
/// takes the original's place. So a reader sees whole steps only, and nobody waits for anybody.
#[derive(Clone)]
pub struct SharedWeights(Arc<Mutex<Weights>>);

impl SharedWeights {
    /// Takes over `weights`, whose trained values nothing else may hold.
    pub fn new(weights: Weights) -> Self {
        Self(Arc::new(Mutex::new(weights)))
    }

    /// The weights after the latest update. Keep them for no longer than `self` is borrowed.
    pub fn current(&self) -> Weights {
        lock(&self.0).clone()
    }

    /// Lets `write` change the trained values in place.
    pub fn update(&mut self, write: impl FnOnce(&Weights) -> Result<()>) -> Result<()> {
        if Arc::get_mut(&mut self.0).is_some() {
            return write(&self.current());
        }
        let next = self.current().detached()?;
        write(&next)?;
        *lock(&self.0) = next;
        Ok(())
    }
}
