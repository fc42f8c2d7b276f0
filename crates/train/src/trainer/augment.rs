//! DiffAug's random choices.

use std::ops::Range;

use sconce_runtime::Rng;
use sconce_runtime::ops::Augmentation;

use crate::config::DiscriminatorConfig;

/// The changes to the images at `places` of the global batch. Which kinds are used is drawn once for the whole batch.
pub(super) fn draw(config: &DiscriminatorConfig, rng: &Rng, places: Range<usize>, side: usize) -> Vec<Augmentation> {
    let mut kinds = rng.clone();
    let [shifted, recoloured, cut] = [(); 3].map(|()| kinds.uniform() < config.augment);
    let [reach, size] = [0.125, config.cutout].map(|share| (share * side as f64).round_ties_even() as i32);
    let change = |place: usize| {
        let (mut rng, mut change) = (rng.fork(place as u64), Augmentation::default());
        let [down, right, brightness, saturation, contrast, top, left] = [(); 7].map(|()| rng.uniform());
        if shifted {
            change.shift = [down, right].map(|draw| (draw * f64::from(2 * reach + 1)) as i32 - reach);
        }
        if recoloured {
            [change.brightness, change.saturation, change.contrast] =
                [brightness - 0.5, 2.0 * saturation, contrast + 0.5].map(|value| value as f32);
        }
        if cut {
            let [top, left] = [top, left].map(|draw| (draw * f64::from(side as i32 + 1 - size % 2)) as i32 - size / 2);
            change.cut = [top, left, size];
        }
        change
    };
    places.map(change).collect()
}
