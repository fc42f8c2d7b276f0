//! The published recipes that turn a photo of any shape into one of a model's size.

use std::borrow::Cow;

use sconce_models::vision::{Framing, Resolution};
use sconce_runtime::{Error, Result, Rng};
use serde::{Deserialize, Serialize};

use super::image::Area;
use super::{Filter, Image};

/// The widest aspect ratio of a random resized crop. The tallest is its inverse.
const MAX_RATIO: f64 = 4.0 / 3.0;
const CROP_ATTEMPTS: usize = 10;

/// How a picture becomes `size` pixels square.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Transform {
    /// Squashes the whole picture, as transformers' ViT image processor does.
    Resize {
        /// The side of the result.
        size: usize,
        /// The resampling filter.
        filter: Filter,
    },
    /// RAE's evaluation: box-filtered halving, a bicubic resize of the short side to `size`, and the centre square.
    AdmCentreCrop {
        /// The side of the result.
        size: usize,
    },
    /// RAE's training: a bicubic resize of the short side to 1.5 times `size`, and a random square.
    RaeRandomCrop {
        /// The side of the result.
        size: usize,
    },
    /// MAE's training: torchvision's `RandomResizedCrop`, bicubic, with aspect ratios from 3/4 to 4/3.
    RandomResizedCrop {
        /// The side of the result.
        size: usize,
        /// The smallest share of the area that a crop covers. MAE uses 0.2.
        min_scale: f64,
        /// Whether half of the results are mirrored.
        flip: bool,
    },
    /// The resize and centre crop of a model's own image processor, as transformers' Pillow backend does them.
    Framed {
        /// The side of the result.
        size: usize,
        /// The resampling filter.
        filter: Filter,
        /// What the processor asks for.
        framing: Framing,
    },
}

impl Transform {
    /// The side of the squares that [`apply`](Self::apply) returns.
    pub fn size(&self) -> usize {
        let (Self::Resize { size, .. }
        | Self::AdmCentreCrop { size }
        | Self::RaeRandomCrop { size }
        | Self::RandomResizedCrop { size, .. }
        | Self::Framed { size, .. }) = *self;
        size
    }

    /// Transforms `image`, or refuses a setting that is out of range. Only the random crops draw from `rng`.
    pub fn apply(&self, image: &Image, rng: &mut Rng) -> Result<Image> {
        self.apply_at(Resolution::square(self.size()), image, rng)
    }

    /// The same recipe for a result of any `size`.
    pub(crate) fn apply_at(&self, size: Resolution, image: &Image, rng: &mut Rng) -> Result<Image> {
        self.check()?;
        Image::check_size(size.width, size.height)?;
        match *self {
            Self::Resize { filter, .. } => image.resize(size.width, size.height, filter),
            Self::AdmCentreCrop { .. } => adm_centre_crop(image, size),
            Self::RaeRandomCrop { .. } => Ok(rae_crop(image, size, |spare| rng.below(spare + 1))),
            Self::RandomResizedCrop { min_scale, flip, .. } => {
                let area = random_area(image.size(), size.width as f64 / size.height as f64, min_scale, rng);
                let mut result = image.crop(area).resize(size.width, size.height, Filter::Bicubic)?;
                if flip && rng.uniform() < 0.5 {
                    result.mirror();
                }
                Ok(result)
            }
            Self::Framed { filter, framing, .. } => frame(image, size, filter, framing),
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        Image::check_size(self.size(), self.size()).map_err(|error| error.within("the transform's size"))?;
        match self {
            Self::RandomResizedCrop { min_scale, .. } if !(0.0..=1.0).contains(min_scale) => {
                Err(Error::input(format!("a crop's min_scale must be between 0 and 1, not {min_scale}")))
            }
            Self::Framed { framing, .. } => framing.check(),
            _ => Ok(()),
        }
    }
}

/// Python's `round`.
fn round(value: f64) -> usize {
    value.round_ties_even() as usize
}

/// A part of the picture as resized to `[height, width]`. `place` turns an axis's spare pixels into an offset.
fn bicubic_part(
    image: &Image,
    [height, width]: [usize; 2],
    size: Resolution,
    mut place: impl FnMut(usize) -> usize,
) -> Image {
    let (height, width) = (height.max(size.height), width.max(size.width));
    let (top, left) = (place(height - size.height), place(width - size.width));
    image.resize_and_crop(width, height, Filter::Bicubic, Area { top, left, width: size.width, height: size.height })
}

fn frame(image: &Image, size: Resolution, filter: Filter, framing: Framing) -> Result<Image> {
    let [width, height] = framing.resized(image.width(), image.height());
    if !framing.crops() && [height, width] != size.sides() {
        let error = Error::input(format!(
            "the model takes {}x{} images, and its preprocessor leaves one of {}x{} at {width}x{height}",
            size.width,
            size.height,
            image.width(),
            image.height()
        ));
        return Err(error.advise("Resize the images, or change its `do_resize`, `size` or `do_center_crop`"));
    }
    let centre = Area {
        left: width.saturating_sub(size.width) / 2,
        top: height.saturating_sub(size.height) / 2,
        width: width.min(size.width),
        height: height.min(size.height),
    };
    let kept = image.resize_and_crop(width, height, filter, centre);
    // A side that is shorter than the crop is padded with black.
    let left = (size.width - centre.width).div_ceil(2);
    let top = (size.height - centre.height).div_ceil(2);
    let bytes = image.format().bytes();
    let mut pixels = vec![0; bytes * size.area()];
    for (line, row) in pixels.chunks_exact_mut(bytes * size.width).skip(top).zip(kept.rows()) {
        line[bytes * left..][..row.len()].copy_from_slice(row);
    }
    Ok(image.computed(size.width, size.height, pixels))
}

/// Of the axis along which `image` has the least to spare for `size`: the side of that, and the image's own.
fn tightest_axis(image: &Image, size: Resolution) -> (usize, usize) {
    if size.height * image.width() >= size.width * image.height() {
        (size.height, image.height())
    } else {
        (size.width, image.width())
    }
}

fn adm_centre_crop(image: &Image, size: Resolution) -> Result<Image> {
    let mut image = Cow::Borrowed(image);
    while image.width() / 2 >= size.width && image.height() / 2 >= size.height {
        image = Cow::Owned(image.resize(image.width() / 2, image.height() / 2, Filter::Box)?);
    }
    let (wanted, own) = tightest_axis(&image, size);
    let scale = wanted as f64 / own as f64;
    Ok(bicubic_part(&image, image.size().sides().map(|side| round(side as f64 * scale)), size, |spare| spare / 2))
}

fn rae_crop(image: &Image, size: Resolution, place: impl FnMut(usize) -> usize) -> Image {
    let (wanted, own) = tightest_axis(image, size);
    bicubic_part(image, image.size().sides().map(|side| wanted * 3 / 2 * side / own), size, place)
}

/// Its width over its height is within [`MAX_RATIO`] of `aspect`.
fn random_area(full: Resolution, aspect: f64, min_scale: f64, rng: &mut Rng) -> Area {
    let Resolution { height: full_height, width: full_width } = full;
    for _ in 0..CROP_ATTEMPTS {
        let area = (full_width * full_height) as f64 * (min_scale + (1.0 - min_scale) * rng.uniform());
        let ratio = aspect * MAX_RATIO.powf(2.0 * rng.uniform() - 1.0);
        let (width, height) = (round((area * ratio).sqrt()), round((area / ratio).sqrt()));
        if (1..=full_width).contains(&width) && (1..=full_height).contains(&height) {
            let (top, left) = (rng.below(full_height - height + 1), rng.below(full_width - width + 1));
            return Area { left, top, width, height };
        }
    }
    let width = full_width.min(round(full_height as f64 * MAX_RATIO * aspect)).max(1);
    let height = full_height.min(round(full_width as f64 * MAX_RATIO / aspect)).max(1);
    Area { left: (full_width - width) / 2, top: (full_height - height) / 2, width, height }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::testing::{digest, input_error, noise, reference};

    #[test]
    fn fixed_transforms_equal_the_python_recipes() {
        let cases: Vec<([usize; 2], Transform, u32)> = reference("transforms");
        assert!(!cases.is_empty());
        for ([width, height], transform, expected) in cases {
            let square = transform.apply(&noise(width, height, 0), &mut Rng::new(0)).unwrap();
            assert_eq!(digest(&square), expected, "{width}x{height}, {transform:?}");
        }
    }

    #[test]
    fn the_rae_crop_equals_torchvision_at_the_same_offset() {
        let cases: Vec<([usize; 3], u32)> = reference("rae_crops");
        assert!(!cases.is_empty());
        for ([width, height, size], expected) in cases {
            assert_eq!(
                digest(&rae_crop(&noise(width, height, 0), Resolution::square(size), |spare| spare / 3)),
                expected
            );
        }
    }

    #[test]
    fn random_areas_are_distributed_as_torchvisions() {
        const DRAWS: usize = 20_000;
        type MeanAndDeviation = [f64; 2];
        let cases: Vec<([usize; 2], [MeanAndDeviation; 4])> = reference("random_areas");
        assert!(!cases.is_empty());
        let mut rng = Rng::new(0);
        for ([width, height], moments) in cases {
            let areas: Vec<_> = (0..DRAWS)
                .map(|_| random_area(Resolution { height, width }, 1.0, 0.2, &mut rng))
                .map(|area| [area.top, area.left, area.height, area.width])
                .collect();
            for (field, [mean, deviation]) in moments.into_iter().enumerate() {
                let ours = areas.iter().map(|area| area[field]).sum::<usize>() as f64 / DRAWS as f64;
                let four_standard_errors = 4.0 * deviation * (2.0 / DRAWS as f64).sqrt();
                assert!((ours - mean).abs() <= four_standard_errors, "{width}x{height} {field}: {ours} for {mean}");
            }
        }
    }

    #[test]
    fn about_half_of_the_crops_are_mirrored() {
        let image = Image::new(2, 2, [[1, 2, 3, 4, 5, 6]; 2].concat()).unwrap();
        let mirrored = |flip| {
            let transform = Transform::RandomResizedCrop { size: 2, min_scale: 1.0, flip };
            let squares = (0..400).map(|seed| transform.apply(&image, &mut Rng::new(seed)).unwrap());
            squares.filter(|square| square.pixels()[..6] == [4, 5, 6, 1, 2, 3]).count()
        };
        assert_eq!(mirrored(false), 0);
        assert!((160..240).contains(&mirrored(true)));
    }

    #[test]
    fn extreme_shapes_keep_their_colour() {
        let size = 32;
        for (width, height) in [(1, 1), (1, 60_000), (60_000, 1), (2, 3)] {
            let image = Image::new(width, height, [10, 120, 250].repeat(width * height)).unwrap();
            for transform in [
                Transform::Resize { size, filter: Filter::Bilinear },
                Transform::AdmCentreCrop { size },
                Transform::RaeRandomCrop { size },
                Transform::RandomResizedCrop { size, min_scale: 0.2, flip: true },
            ] {
                let square = transform.apply(&image, &mut Rng::new(3)).unwrap();
                assert!(square.pixels() == [10, 120, 250].repeat(size * size), "{width}x{height}, {transform:?}");
            }
        }
    }

    #[test]
    fn senseless_settings_are_refused() {
        let refusal = |transform: Transform| input_error(transform.apply(&noise(4, 4, 0), &mut Rng::new(0)));
        assert!(refusal(Transform::AdmCentreCrop { size: 0 }).contains("no pixels"));
        assert!(refusal(Transform::RaeRandomCrop { size: usize::MAX }).contains("past the limit"));
        assert!(
            refusal(Transform::RandomResizedCrop { size: 8, min_scale: f64::NAN, flip: false }).contains("min_scale")
        );
    }
}
