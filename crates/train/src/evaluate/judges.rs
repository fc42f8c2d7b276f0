//! The networks that score pictures: LPIPS for pairs, and DINOv2 and Inception for whole sets.

use std::borrow::Cow;

use rayon::prelude::*;
use sconce_models::vision::{Dinov2, Inception, Lpips, PixelFormat};
use sconce_runtime::{Error, Result};

use crate::Ranks;
use crate::data::{Filter, Image};
use crate::metrics::Moments;

/// VGG16's unfolded first layers take 2.3 KB for each pixel.
const MAX_LPIPS_PIXELS: usize = 1 << 21;

#[derive(Clone, Copy, Default)]
pub(crate) struct Judges<'a> {
    pub lpips: Option<&'a Lpips>,
    pub dinov2: Option<&'a Dinov2>,
    pub inception: Option<&'a Inception>,
}

/// Some images' features by DINOv2 and by Inception. One that is not asked for has none.
pub(crate) struct Features([Vec<f32>; 2]);

/// The running moments of one set's [`Features`].
pub(crate) struct SetMoments([Option<Moments>; 2]);

/// The Fréchet distances that were asked for.
pub(crate) struct SetDistances {
    pub frechet_dinov2: Option<f64>,
    pub fid: Option<f64>,
}

fn in_rgb<'a>(images: &[&'a Image]) -> Vec<Cow<'a, Image>> {
    images.iter().map(|image| image.to_rgb()).collect()
}

fn packed<'a>(images: impl IntoIterator<Item = &'a Image>) -> Vec<u8> {
    images.into_iter().map(Image::pixels).collect::<Vec<_>>().concat()
}

impl Judges<'_> {
    /// The widths of DINOv2's and of Inception's features.
    pub fn widths(&self) -> [Option<usize>; 2] {
        [self.dinov2.map(Dinov2::width), self.inception.map(Inception::width)]
    }

    /// They see pictures as 8-bit RGB, which only grey and colour have a meaning in.
    pub fn check(&self, format: PixelFormat) -> Result<()> {
        let is_needed = self.lpips.is_some() || self.widths() != [None; 2];
        match format.channels() {
            channels @ (2 | 4..) if is_needed => Err(Error::input(format!(
                "LPIPS and the Fréchet distances take grey or colour, not {channels} channels"
            ))),
            _ => Ok(()),
        }
    }

    /// The LPIPS of each pair of images, which all have one size.
    pub fn lpips(&self, first: &[&Image], second: &[&Image]) -> Result<Option<Vec<f64>>> {
        let (Some(lpips), Some(size)) = (self.lpips, first.first().map(|image| image.size())) else { return Ok(None) };
        if size.area() > MAX_LPIPS_PIXELS {
            let error = Error::input(format!("LPIPS takes at most {MAX_LPIPS_PIXELS} pixels, not {size}"));
            return Err(error.advise("Give a smaller `--image-size`"));
        }
        let [first, second] = [first, second].map(|images| packed(in_rgb(images).iter().map(AsRef::as_ref)));
        lpips.distances_at(&first, &second, size).map(Some)
    }

    pub fn features(&self, images: &[&Image]) -> Result<Features> {
        let by_dinov2 = |dinov2: &Dinov2| {
            let resize =
                |image: &&Image| image.to_rgb().resize(dinov2.image_size(), dinov2.image_size(), Filter::Bicubic);
            dinov2.features(&packed(&images.par_iter().map(resize).collect::<Result<Vec<_>>>()?))
        };
        let by_inception = |inception: &Inception| {
            inception.features(&in_rgb(images).iter().map(|image| (image.pixels(), image.size())).collect::<Vec<_>>())
        };
        Ok(Features([
            self.dinov2.map_or(Ok(Vec::new()), by_dinov2)?,
            self.inception.map_or(Ok(Vec::new()), by_inception)?,
        ]))
    }

    pub fn moments(&self) -> SetMoments {
        SetMoments(self.widths().map(|width| width.map(Moments::new)))
    }
}

impl SetMoments {
    pub fn add(&mut self, features: &Features) {
        for (moments, features) in self.0.iter_mut().zip(&features.0) {
            if let Some(moments) = moments {
                moments.add(features);
            }
        }
    }

    /// Between two sets, of which each rank has seen a part, and the smaller has so many `images`.
    pub fn distances(self, other: Self, images: usize, ranks: &Ranks) -> Result<SetDistances> {
        let distance = |(mut first, mut second): (Moments, Moments)| {
            if images < 2 {
                return Err(Error::input("a Fréchet distance needs at least two images"));
            }
            ranks.sum_on_first(&mut first.sums)?;
            ranks.sum_on_first(&mut second.sums)?;
            ranks.first(if ranks.is_first() { first.distance(&second) } else { 0.0 })
        };
        let (Self([dinov2, inception]), Self([other_dinov2, other_inception])) = (self, other);
        Ok(SetDistances {
            frechet_dinov2: dinov2.zip(other_dinov2).map(distance).transpose()?,
            fid: inception.zip(other_inception).map(distance).transpose()?,
        })
    }
}
