//! Losses written in ordinary candle.

use candle_core::{DType, Tensor, Var};
use sconce_models::vision::{Autoencoder, Input, Prediction};
use sconce_runtime::{Error, Result};

/// What a [`Loss`] is given. Images are f32 `[batch, channels, height, width]` on a scale of 0 to 1.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LossInput {
    /// The model's output, not clamped. candle's autograd follows it.
    pub reconstruction: Tensor,
    /// What it should be.
    pub original: Tensor,
    /// For ViT-MAE, `[batch, 1, height, width]` with 1 where a pixel was hidden.
    pub hidden: Option<Tensor>,
}

/// A training loss to use in place of the model's own. Closures are losses.
pub trait Loss: Send {
    /// The mean loss of the images, as a scalar.
    fn loss(&self, images: &LossInput) -> candle_core::Result<Tensor>;
}

impl<F: Fn(&LossInput) -> candle_core::Result<Tensor> + Send> Loss for F {
    fn loss(&self, images: &LossInput) -> candle_core::Result<Tensor> {
        self(images)
    }
}

/// The loss, and the gradient of `scale` times it. The prediction is a leaf for candle, whose autograd stops there.
pub(crate) fn differentiate(
    loss: &dyn Loss,
    model: &Autoencoder,
    input: &Input,
    prediction: &Prediction,
    scale: f64,
) -> Result<(Tensor, Tensor)> {
    let leaf = Var::from_tensor(&prediction.patches)?;
    let (reconstruction, original, hidden) = model.as_images(input, leaf.as_tensor(), prediction)?;
    let value = loss.loss(&LossInput { reconstruction, original, hidden })?;
    if value.elem_count() != 1 {
        return Err(Error::input(format!("a loss must be one number, not a tensor of shape {:?}", value.dims())));
    }
    let gradient = (&value * scale)?.backward()?.remove(&leaf).ok_or_else(|| {
        Error::input("the loss gives the reconstruction no gradient. candle's `softmax_last_dim` and fused norms cut it silently")
    })?;
    Ok((value.detach().to_dtype(DType::F32)?.flatten_all()?, gradient.contiguous()?))
}
