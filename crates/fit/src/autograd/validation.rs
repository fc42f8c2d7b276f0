//! Streams validation samples through a model, in batches that are safe to launch.

use std::cell::Cell;
use std::collections::BTreeMap;

use candle_core::{D, DType, Device, Tensor};
use sconce_runtime::stream::{Streamer, Sums};
use sconce_runtime::{Error, Result, Runtime, nn};

use crate::{Ranks, Scores};

pub(super) type OfSamples<'a, T> = Box<dyn Fn(&[usize]) -> candle_core::Result<T> + 'a>;
pub(super) type InverseScaling<'a> = Box<dyn Fn(&Tensor) -> candle_core::Result<Tensor> + 'a>;

/// What is computed for the samples with some indices.
pub(super) enum Measure<'a> {
    /// Their mean loss.
    Loss(OfSamples<'a, Tensor>),
    /// Their predictions and their targets.
    Regression(OfSamples<'a, (Tensor, Tensor)>),
}

pub(super) struct Validator<'a> {
    pub(super) samples: usize,
    pub(super) measure: Measure<'a>,
    pub(super) batch: Option<usize>,
    pub(super) inverse_scaling: Option<InverseScaling<'a>>,
    /// Whether it has been said that `batch` is too large.
    pub(super) has_noted_split: Cell<bool>,
}

/// `loss` as an f32 scalar.
pub(super) fn one_number(loss: Tensor) -> Result<Tensor> {
    if loss.elem_count() != 1 {
        return Err(Error::input(format!("the loss has shape {:?}", loss.dims())).advise("Return the batch's mean"));
    }
    Ok(loss.reshape(())?.to_dtype(DType::F32)?)
}

impl Validator<'_> {
    /// Each rank takes its share of the samples, and all get the same scores.
    pub(super) fn score(&self, runtime: &Runtime, ranks: &Ranks) -> Result<Scores> {
        let mut sums = Sums::default();
        let mut total_loss = [0.0];
        ranks.together(|| {
            self.stream(runtime, ranks, |results| match self.measure {
                Measure::Loss(_) => {
                    total_loss[0] += results.sum_all()?.to_scalar::<f64>()?;
                    Ok(())
                }
                Measure::Regression(_) => self.compare(&results, &mut sums),
            })
        })?;
        ranks.sum(&mut total_loss)?;
        let mut all = Sums::default();
        for part in ranks.all(sums)? {
            all.merge(&part);
        }
        let Some(figures) = all.finish() else {
            return Ok(Scores { loss: total_loss[0] / self.samples as f64, metrics: BTreeMap::new(), picture: None });
        };
        let mut metrics = BTreeMap::from([("mse".into(), figures.mse), ("mae".into(), figures.mae)]);
        metrics.extend(figures.r2.map(|r2| ("r2".into(), r2)));
        Ok(Scores { loss: figures.mse, metrics, picture: None })
    }

    /// Hands `sink` a row of f64 results for each sample of this rank. The streamer's inputs are the samples' indices.
    fn stream(&self, runtime: &Runtime, ranks: &Ranks, mut sink: impl FnMut(Tensor) -> Result<()>) -> Result<()> {
        let share = ranks.share(self.samples);
        if share.is_empty() {
            return Ok(());
        }
        let model = |numbers: &Tensor| {
            let indices: Vec<usize> = numbers.to_vec1::<i64>()?.into_iter().map(|index| index as usize).collect();
            let guarded = || {
                runtime.guard().checks_result().run(|| {
                    let results = self.results(&indices)?;
                    runtime.require_finite(
                        "a result or a target",
                        &results.detach().to_dtype(DType::F32)?.contiguous()?,
                    )?;
                    Ok(results)
                })
            };
            // The streamer tracks its input when it wants to see the graph, to learn what a sample costs.
            Ok(if numbers.track_op() { guarded() } else { nn::no_grad(guarded) }?)
        };
        let mut streamer = Streamer::new(&model, runtime.device()).limits(ranks.limits(runtime)?);
        if let Some(batch) = self.batch {
            streamer = streamer.batch(batch);
        }
        let numbers = Tensor::arange(share.start as i64, share.end as i64, &Device::Cpu)?;
        let report = streamer.predict(&numbers, |results| sink(results.to_dtype(DType::F64)?))?;
        if self.batch.is_some_and(|asked| report.batch < asked.min(report.samples))
            && !self.has_noted_split.replace(true)
        {
            ranks.notify(runtime, format!("validation takes {report}"));
        }
        Ok(())
    }

    /// `[samples]` of the mean loss, or `[samples, .., 2]` of predictions and targets.
    fn results(&self, indices: &[usize]) -> Result<Tensor> {
        match &self.measure {
            Measure::Loss(loss) => Ok(one_number(loss(indices)?)?.broadcast_as(indices.len())?.contiguous()?),
            Measure::Regression(predict) => {
                let (predictions, targets) = predict(indices)?;
                let long_axes =
                    |tensor: &Tensor| tensor.dims().iter().copied().filter(|size| *size != 1).collect::<Vec<_>>();
                if long_axes(&predictions) != long_axes(&targets) {
                    let (predicted, target) = (predictions.dims(), targets.dims());
                    return Err(Error::input(format!(
                        "the predictions have shape {predicted:?}, but the targets have {target:?}"
                    )));
                }
                let dtype = if targets.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
                let targets = targets.reshape(predictions.shape())?.to_dtype(dtype)?.to_device(predictions.device())?;
                Ok(Tensor::stack(&[predictions.to_dtype(dtype)?, targets], predictions.rank())?)
            }
        }
    }

    fn compare(&self, results: &Tensor, sums: &mut Sums) -> Result<()> {
        let in_real_units = |part: usize| -> Result<Vec<f64>> {
            let values = results.narrow(D::Minus1, part, 1)?.squeeze(D::Minus1)?;
            let Some(unscale) = &self.inverse_scaling else { return Ok(values.flatten_all()?.to_vec1()?) };
            let unscaled = unscale(&values).map_err(|error| Error::from(error).within("the inverse scaling"))?;
            let real: Vec<f64> = unscaled.flatten_all()?.to_vec1()?;
            if unscaled.dims() != values.dims() || !real.iter().all(|value| value.is_finite()) {
                return Err(Error::input("the inverse scaling must keep the shape, and give finite values"));
            }
            Ok(real)
        };
        let predictions = in_real_units(0)?;
        sums.add(&predictions, &in_real_units(1)?, predictions.len() / results.dim(0)?);
        Ok(())
    }
}
