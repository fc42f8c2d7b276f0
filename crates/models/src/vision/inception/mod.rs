//! Inception-2015-12-05, whose features FID is taken on.

mod description;
mod input;
mod layers;

use candle_core::Tensor;
use rayon::prelude::*;
use sconce_runtime::parameters::Weights;
use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, Precision, Result, Runtime};

use self::input::SIDE;
use self::layers::{Builder, Grids, Layer};
use super::Resolution;
use super::files::{critics, published};
use crate::source::Hub;

/// The classes that the 2015 network was trained on. torchvision's, whose tensors have the same names, has 1,000.
const CLASSES: usize = 1008;

/// Describes an image by the 2,048 features of Inception's last pooling, as TensorFlow and torch-fidelity do.
///
/// It always computes in f32, since 16 bits would move FID. Its module paths begin `inception.`.
pub struct Inception {
    layers: Vec<Layer>,
    weights: Weights,
    width: usize,
}

impl std::fmt::Debug for Inception {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Inception").field("width", &self.width).finish_non_exhaustive()
    }
}

impl Inception {
    /// Loads `weights`: a file, a folder or a Hub id, under torch-fidelity's names.
    ///
    /// Without them it takes the released file, from torch's cache or else from torch-fidelity's own address.
    pub fn open(runtime: &Runtime, weights: Option<&str>, hub: &Hub) -> Result<Self> {
        let file = match weights {
            Some(name) => critics::open(name, hub)?,
            None => WeightFile::open(published::inception(runtime, hub)?)?,
        };
        if let Ok(classes) = critics::find(&file, &["fc.bias".into()], "a classifier")
            && classes.shape != [CLASSES]
        {
            let problem = format!("its classifier has shape {:?}, so it is not FID's Inception", classes.shape);
            return Err(Error::reading(file.path(), problem).advise("Use torch-fidelity's weights, not torchvision's"));
        }
        let mut builder = Builder::new(runtime, &file);
        let (layers, width) = builder.chain("", description::NETWORK, 3)?;
        Ok(Self { layers, weights: builder.finish()?, width })
    }

    /// The features of one image.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The features of packed RGB images of any sizes, one image after another, computed under the guard.
    pub fn features(&self, images: &[(&[u8], Resolution)]) -> Result<Vec<f32>> {
        if let Some((pixels, size)) =
            images.iter().find(|(pixels, size)| pixels.is_empty() || pixels.len() != size.area().saturating_mul(3))
        {
            return Err(Error::input(format!("{} bytes are not an RGB image of {size} pixels", pixels.len())));
        }
        // An image's widest unfolded layer takes 25 MB.
        let batch = if self.weights.site().runtime().device().is_cpu() { 2 } else { 32 };
        Ok(images.chunks(batch).map(|images| self.describe(images)).collect::<Result<Vec<_>>>()?.concat())
    }

    fn describe(&self, images: &[(&[u8], Resolution)]) -> Result<Vec<f32>> {
        let site = self.weights.site();
        let resized: Vec<Vec<f32>> = images.par_iter().map(|(pixels, size)| input::prepare(pixels, *size)).collect();
        let cells: Tensor = site.upload(resized.concat(), (images.len() * SIDE * SIDE, 3), Precision::F32)?;
        site.runtime().guard().run(|| {
            let input = Grids { cells: cells.clone(), side: SIDE, rectify: false };
            let features = layers::run(&self.layers, &self.weights, input)?.cells;
            site.runtime().require_finite("Inception's output", &features)?;
            site.download(&features)
        })
    }
}
