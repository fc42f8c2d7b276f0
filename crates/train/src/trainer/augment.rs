//! DiffAug's random choices.

use std::ops::Range;

use sconce_models::vision::Resolution;
use sconce_runtime::Rng;
use sconce_runtime::ops::Augmentation;

use crate::config::DiscriminatorConfig;

/// The changes to the images at `places` of the global batch. Which kinds are used is drawn once for the whole batch.
pub(super) fn draw(
    config: &DiscriminatorConfig,
    rng: &Rng,
    places: Range<usize>,
    size: Resolution,
) -> Vec<Augmentation> {
    let mut kinds = rng.clone();
    let [shifted, recoloured, cut] = [(); 3].map(|()| kinds.uniform() < config.augment);
    let sides = size.sides().map(|side| side as i32);
    let [reach, hole] =
        [0.125, config.cutout].map(|share| sides.map(|side| (share * f64::from(side)).round_ties_even() as i32));
    let change = |place: usize| {
        let (mut rng, mut change) = (rng.fork(place as u64), Augmentation::default());
        let [down, right, brightness, saturation, contrast, top, left] = [(); 7].map(|()| rng.uniform());
        if shifted {
            change.shift = [(down, reach[0]), (right, reach[1])]
                .map(|(draw, reach)| (draw * f64::from(2 * reach + 1)) as i32 - reach);
        }
        if recoloured {
            [change.brightness, change.saturation, change.contrast] =
                [brightness - 0.5, 2.0 * saturation, contrast + 0.5].map(|value| value as f32);
        }
        if cut {
            let start =
                |draw: f64, axis: usize| (draw * f64::from(sides[axis] + 1 - hole[axis] % 2)) as i32 - hole[axis] / 2;
            change.cut = [start(top, 0), start(left, 1), hole[0], hole[1]];
        }
        change
    };
    places.map(change).collect()
}
