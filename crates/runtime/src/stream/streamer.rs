//! Runs any candle model over more data than one launch can take.

use std::fmt;

use candle_core::{DType, Device, Module, Tensor};
use serde::Serialize;

use super::chunks::Chunks;
use super::measure::Trials;
use super::metrics::Sums;
use super::{BatchPlan, Bound, Footprint, Limits, RegressionMetrics};
use crate::{Error, ErrorKind, Result};

type Loss<'a> = dyn Fn(&Tensor, &Tensor) -> candle_core::Result<Tensor> + 'a;
type Observer<'a> = dyn Fn(usize) -> Result<()> + 'a;

const INPUTS: usize = 0;
const TARGETS: usize = 1;

/// Streams data from the host through a model, in batches that are safe to launch.
///
/// The first axis of every tensor counts samples, and the model must treat each sample on its own. Data is one host
/// tensor of any size, or an iterator of chunks of any sizes; only one batch at a time goes to the device.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use sconce_runtime::stream::Streamer;
///
/// let model = |x: &Tensor| x.sum_keepdim(1);
/// let inputs = Tensor::new(&[[1_f32, 2.], [3., 4.], [5., 6.]], &Device::Cpu)?;
/// let targets = Tensor::new(&[3_f32, 7., 14.], &Device::Cpu)?;
/// let (metrics, report) = Streamer::new(&model, &Device::Cpu).batch(10_000_000).evaluate(&inputs, &targets)?;
/// assert_eq!((metrics.mae, report.samples), (1.0, 3));
/// # Ok::<(), sconce_runtime::Error>(())
/// ```
pub struct Streamer<'a> {
    model: &'a dyn Module,
    device: Device,
    batch: Option<usize>,
    footprint: Option<Footprint>,
    limits: Option<Limits>,
    inverse_scaling: Option<Box<dyn Module + 'a>>,
    loss: Option<Box<Loss<'a>>>,
    observer: Box<Observer<'a>>,
}

/// How the data was cut into batches.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StreamReport {
    /// The samples that went through the model.
    pub samples: usize,
    /// The batch size at the end, after any retries.
    pub batch: usize,
    /// What decided that size.
    pub bound_by: Bound,
    /// Every limit that the requested size was past.
    pub exceeded: Vec<Bound>,
}

impl fmt::Display for StreamReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} samples in batches of {}, bound by {}", self.samples, self.batch, self.bound_by)
    }
}

impl<'a> Streamer<'a> {
    /// Streams through `model`, a candle module or a closure over `&Tensor`, whose weights are on `device`.
    pub fn new(model: &'a dyn Module, device: &Device) -> Self {
        let (device, observer) = (device.clone(), Box::new(|_| Ok(())));
        Self { model, device, batch: None, footprint: None, limits: None, inverse_scaling: None, loss: None, observer }
    }

    /// Asks for a batch size, which is lowered if it is not safe. The default is automatic.
    #[must_use]
    pub fn batch(self, batch: usize) -> Self {
        Self { batch: Some(batch), ..self }
    }

    /// States what a sample costs. Otherwise it is measured, in a few extra calls on copies of the first sample.
    ///
    /// State it if the cost depends on a sample's values, or if the model must see each sample only once.
    #[must_use]
    pub fn footprint(self, footprint: Footprint) -> Self {
        Self { footprint: Some(footprint), ..self }
    }

    /// Plans within these limits, in place of the device's own.
    #[must_use]
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits: Some(limits), ..self }
    }

    /// Maps predictions and targets back to their real units. It gets f64 batches on the host.
    #[must_use]
    pub fn inverse_scaling(self, unscale: impl Fn(&Tensor) -> candle_core::Result<Tensor> + 'a) -> Self {
        Self { inverse_scaling: Some(Box::new(unscale)), ..self }
    }

    /// Adds a loss of `(predictions, targets)`, which returns the batch's mean or a value for each sample.
    ///
    /// It gets f64 batches on the host, before any inverse scaling, so that it compares with the training loss.
    #[must_use]
    pub fn loss(self, loss: impl Fn(&Tensor, &Tensor) -> candle_core::Result<Tensor> + 'a) -> Self {
        Self { loss: Some(Box::new(loss)), ..self }
    }

    /// Calls `observer` after each batch with the number of samples done. An error from it stops the work.
    #[must_use]
    pub fn on_progress(self, observer: impl Fn(usize) -> Result<()> + 'a) -> Self {
        Self { observer: Box::new(observer), ..self }
    }

    /// Compares the model's predictions for `inputs` with `targets`.
    pub fn evaluate(&self, inputs: &Tensor, targets: &Tensor) -> Result<(RegressionMetrics, StreamReport)> {
        self.evaluate_chunks([Ok((inputs.clone(), targets.clone()))])
    }

    /// As [`evaluate`](Self::evaluate), over `(inputs, targets)` chunks that are read as they are needed.
    pub fn evaluate_chunks(
        &self,
        chunks: impl IntoIterator<Item = candle_core::Result<(Tensor, Tensor)>>,
    ) -> Result<(RegressionMetrics, StreamReport)> {
        let mut sums = Sums::default();
        let chunks = chunks.into_iter().map(|chunk| chunk.map(<[Tensor; 2]>::from));
        let report = self.run(Chunks::new(chunks), |chunks, predictions| {
            let targets = chunks.peek(TARGETS, predictions.dim(0)?)?;
            self.score(&mut sums, chunks.position(), &predictions, &targets)
        })?;
        Ok((sums.finish().ok_or_else(no_samples)?, report))
    }

    /// Hands the predictions for `inputs` to `sink`, batch by batch and in order, each sample once.
    ///
    /// They are on the host, in the model's type, or in f64 after an inverse scaling.
    pub fn predict(&self, inputs: &Tensor, sink: impl FnMut(Tensor) -> Result<()>) -> Result<StreamReport> {
        self.predict_chunks([Ok(inputs.clone())], sink)
    }

    /// As [`predict`](Self::predict), over chunks that are read as they are needed.
    pub fn predict_chunks(
        &self,
        chunks: impl IntoIterator<Item = candle_core::Result<Tensor>>,
        mut sink: impl FnMut(Tensor) -> Result<()>,
    ) -> Result<StreamReport> {
        let chunks = chunks.into_iter().map(|chunk| chunk.map(|inputs| [inputs]));
        self.run(Chunks::new(chunks), |chunks, predictions| {
            let predictions = self.unscale(&predictions)?;
            finite_values(&predictions, chunks.position(), "prediction", ErrorKind::NonFinite)?;
            sink(predictions)
        })
    }

    /// Only the model's part is retried, so `deliver` sees each sample once whatever it does.
    fn run<I: Iterator<Item = candle_core::Result<[Tensor; N]>>, const N: usize>(
        &self,
        mut chunks: Chunks<I, N>,
        mut deliver: impl FnMut(&Chunks<I, N>, Tensor) -> Result<()>,
    ) -> Result<StreamReport> {
        if chunks.fill(1)? == 0 {
            return Err(no_samples());
        }
        let mut plan = self.plan(chunks.peek(INPUTS, 1)?)?;
        while let size @ 1.. = chunks.fill(plan.batch())? {
            match self.forward(&chunks.peek(INPUTS, size)?) {
                Ok(predictions) => {
                    deliver(&chunks, predictions)?;
                    chunks.consume(size)?;
                    (self.observer)(chunks.position())?;
                }
                Err(error) => plan.recover(size, error).map_err(|error| error.within(span(chunks.position(), size)))?,
            }
        }
        let (batch, bound_by, exceeded) = (plan.batch(), plan.bound_by(), plan.exceeded());
        Ok(StreamReport { samples: chunks.position(), batch, bound_by, exceeded })
    }

    fn plan(&self, sample: Tensor) -> Result<BatchPlan> {
        let limits = &self.limits.clone().map_or_else(|| Limits::of(&self.device), Ok)?;
        match &self.footprint {
            Some(footprint) => BatchPlan::new(self.batch, footprint, limits),
            None => Trials { model: self.model, device: &self.device, limits, sample }.plan(self.batch),
        }
    }

    fn forward(&self, inputs: &Tensor) -> Result<Tensor> {
        let predictions = self.model.forward(&inputs.to_device(&self.device)?)?;
        if predictions.dims().first() != inputs.dims().first() || predictions.elem_count() == 0 {
            return Err(Error::input(format!("the model turned {:?} into {:?}", inputs.dims(), predictions.dims()))
                .advise("It must return a prediction for each sample, along the first axis"));
        }
        Ok(predictions.detach().to_device(&Device::Cpu)?)
    }

    fn unscale(&self, values: &Tensor) -> Result<Tensor> {
        let Some(inverse_scaling) = &self.inverse_scaling else { return Ok(values.clone()) };
        let unscaled = inverse_scaling.forward(&values.to_dtype(DType::F64)?);
        let unscaled = unscaled.map_err(|error| Error::from(error).within("the inverse scaling"))?;
        if unscaled.dims() != values.dims() {
            let (before, after) = (values.dims(), unscaled.dims());
            return Err(Error::input(format!("the inverse scaling turned {before:?} into {after:?}: keep the shape")));
        }
        Ok(unscaled)
    }

    fn score(&self, sums: &mut Sums, first: usize, predictions: &Tensor, targets: &Tensor) -> Result<()> {
        let samples = predictions.dim(0)?;
        let long_axes = |tensor: &Tensor| tensor.dims().iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        if long_axes(predictions) != long_axes(targets) {
            let (predicted, target) = (&predictions.dims()[1..], &targets.dims()[1..]);
            return Err(Error::input(format!("a prediction has shape {predicted:?}, but a target has {target:?}")));
        }
        let targets = targets.reshape(predictions.shape())?;
        let predicted = finite_values(&self.unscale(predictions)?, first, "prediction", ErrorKind::NonFinite)?;
        let expected = finite_values(&self.unscale(&targets)?, first, "target", ErrorKind::Input)?;
        sums.add(&predicted, &expected, predicted.len() / samples);
        if let Some(loss) = &self.loss {
            let mean = loss(&predictions.to_dtype(DType::F64)?, &targets.to_dtype(DType::F64)?)
                .and_then(|values| values.to_dtype(DType::F64)?.mean_all()?.to_scalar::<f64>())
                .map_err(|error| Error::from(error).within("the loss"))?;
            if !mean.is_finite() {
                return Err(Error::new(
                    ErrorKind::NonFinite,
                    format!("the loss of {} is {mean}", span(first, samples)),
                ));
            }
            sums.add_loss(mean, samples);
        }
        Ok(())
    }
}

/// The values of a batch that begins at sample `first`, or an error that names the sample with a NaN or an infinity.
fn finite_values(batch: &Tensor, first: usize, what: &str, kind: ErrorKind) -> Result<Vec<f64>> {
    let values = batch.to_dtype(DType::F64)?.flatten_all()?.to_vec1::<f64>()?;
    let Some(index) = values.iter().position(|value| !value.is_finite()) else { return Ok(values) };
    let sample = first + index / (values.len() / batch.dim(0)?);
    Err(Error::new(kind, format!("the {what} for sample {sample} (counting from 0) holds {}", values[index])))
}

fn span(first: usize, samples: usize) -> String {
    if samples == 1 { format!("sample {first}") } else { format!("samples {first} to {}", first + samples - 1) }
}

fn no_samples() -> Error {
    Error::input("the data holds no samples")
}
