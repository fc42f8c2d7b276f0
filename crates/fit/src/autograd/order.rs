//! The order of the training samples: one shuffled epoch after another, as a function of the seed.

use sconce_runtime::Rng;

pub(super) struct Order {
    rng: Rng,
    /// The epoch that `shuffled` is for.
    epoch: Option<u64>,
    shuffled: Vec<usize>,
}

impl Order {
    pub(super) fn new(samples: usize, seed: u64) -> Self {
        Self { rng: Rng::new(seed).named("order"), epoch: None, shuffled: vec![0; samples] }
    }

    /// The sample that is drawn after `position` others.
    pub(super) fn sample_at(&mut self, position: u64) -> usize {
        let samples = self.shuffled.len() as u64;
        let epoch = position / samples;
        if self.epoch != Some(epoch) {
            self.shuffled = (0..self.shuffled.len()).collect();
            self.rng.fork(epoch).shuffle(&mut self.shuffled);
            self.epoch = Some(epoch);
        }
        self.shuffled[(position % samples) as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_epoch_has_every_sample_once_in_its_own_order_wherever_it_is_entered() {
        let mut order = Order::new(20, 1);
        let drawn: Vec<usize> = (0..40).map(|position| order.sample_at(position)).collect();
        assert_ne!(drawn[..20], drawn[20..]);
        for epoch in drawn.chunks(20) {
            assert!((0..20).all(|sample| epoch.contains(&sample)));
        }
        assert_eq!(Order::new(20, 1).sample_at(27), drawn[27]);
    }
}
