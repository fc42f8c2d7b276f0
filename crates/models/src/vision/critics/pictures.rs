//! Pictures on the device, in whatever order and scale they were made.

use candle_core::Tensor;
use sconce_runtime::ops::{Resample, Sink, Tiling};
use sconce_runtime::{Error, Result};

use crate::vision::{Autoencoder, Input, Prediction, Resolution, Tape};

/// What takes a scale of 0 to 1 to another: a mean and a deviation for each channel.
pub(super) type Scale = [[f32; 3]; 2];

pub(super) const MINUS_ONE_TO_ONE: Scale = [[0.5; 3], [0.5; 3]];

/// A batch of RGB pictures.
#[derive(Clone)]
pub struct Pictures {
    /// A row for each picture.
    pub(super) values: Tensor,
    tiling: Tiling,
    scale: Scale,
}

impl Pictures {
    pub(super) fn new(values: &Tensor, tiling: Tiling, scale: Scale) -> Result<Self> {
        Ok(Self { values: values.reshape(((), tiling.values()))?, tiling, scale })
    }

    /// From pixels in which `white` is the largest value.
    pub(super) fn from_pixels(values: &Tensor, size: Resolution, white: f32) -> Result<Self> {
        Self::new(values, Tiling::pixels(size.sides()), [[0.0; 3], [1.0 / white; 3]])
    }

    pub(super) fn count(&self) -> usize {
        self.values.dims()[0]
    }

    pub(super) fn size(&self) -> [usize; 2] {
        self.tiling.size()
    }

    /// Parts of even size, with at most `most` pictures in each.
    pub(super) fn parts(&self, most: usize) -> Result<Vec<Self>> {
        let each = self.count().div_ceil(self.count().div_ceil(most.max(1)).max(1)).max(1);
        let part = |first: usize| {
            Ok(Self { values: self.values.narrow(0, first, each.min(self.count() - first))?, ..self.clone() })
        };
        (0..self.count()).step_by(each).map(part).collect()
    }

    /// The way from these pictures to another order and scale.
    pub(super) fn conversion(&self, to: Tiling, [mean, deviation]: Scale) -> Resample {
        let [own_mean, own_deviation] = self.scale;
        Resample {
            from: self.tiling,
            to,
            scale: std::array::from_fn(|channel| own_deviation[channel] / deviation[channel]),
            shift: std::array::from_fn(|channel| (own_mean[channel] - mean[channel]) / deviation[channel]),
            quantise: false,
        }
    }
}

/// What a critic needs of an RAE.
#[doc(hidden)]
impl Autoencoder {
    /// The reconstructions. Their gradient has the shape of the predicted patches.
    pub fn reconstructions(&self, prediction: &Prediction) -> Result<Pictures> {
        let architecture = self.architecture();
        let tiling = Tiling::patches(architecture.size().sides(), architecture.decoder_patch(), false);
        match architecture.output_statistics().map(<[f32; 3]>::try_from) {
            [Ok(mean), Ok(deviation)] => Pictures::new(&prediction.patches, tiling, [mean, deviation]),
            _ => Err(Error::input("LPIPS and the discriminator take three channels")),
        }
    }

    pub fn originals(&self, input: &Input) -> Result<Pictures> {
        Pictures::from_pixels(&input.images, self.architecture().size(), self.architecture().pixel_format().white())
    }

    /// The shape of the last layer's weight.
    pub fn last_layer_shape(&self) -> (usize, usize) {
        (3 * self.architecture().decoder_patch().pow(2), self.architecture().decoder.width)
    }

    /// What `gradient`, of the predicted patches, would give the last layer's weight. It is one product.
    pub fn last_layer_gradient(&self, tape: &Tape, gradient: &Tensor, sink: &Sink) -> Result<()> {
        self.head().linear_weight_gradient(gradient, &tape.decoder.head_input, sink)
    }
}
