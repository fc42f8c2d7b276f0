//! The builder of a fit.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use candle_core::Tensor;
use sconce_runtime::nn::Variables;
use sconce_runtime::{Error, Result};

use super::validation::{InverseScaling, Measure, Validator};
use super::{Config, Data, Progress, Summary, Validation};
use crate::checkpoint::Store;
use crate::{Job, Ranks, Task};

/// Without validation data, progress is shown on at most this many training samples.
const STAND_INS: usize = 256;

/// A training job for a model that was built from some [`Variables`].
///
/// Its closures may be called again for the same samples, after a fault. So they must not update anything.
#[must_use]
pub struct Fit<'a> {
    pub(super) variables: Variables,
    pub(super) config: Config,
    pub(super) out: PathBuf,
    pub(super) resume: bool,
    pub(super) stop: Arc<AtomicBool>,
    ranks: Option<Ranks>,
    observer: Box<dyn FnMut(Progress) + 'a>,
    /// With its number of samples.
    validation: Option<(candle_core::Result<usize>, Measure<'a>)>,
    validation_batch: Option<usize>,
    inverse_scaling: Option<InverseScaling<'a>>,
}

impl std::fmt::Debug for Fit<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Fit").field("config", &self.config).field("out", &self.out).finish_non_exhaustive()
    }
}

impl<'a> Fit<'a> {
    /// A fit that writes to the folder `out`. Build the model first.
    pub fn new(variables: &Variables, config: Config, out: impl Into<PathBuf>) -> Self {
        Self {
            variables: variables.clone(),
            config,
            out: out.into(),
            resume: false,
            stop: Arc::default(),
            ranks: None,
            observer: Box::new(|_| ()),
            validation: None,
            validation_batch: None,
            inverse_scaling: None,
        }
    }

    /// Goes on from the folder's newest whole checkpoint, or from the start if it has none.
    pub fn resume(self, resume: bool) -> Self {
        Self { resume, ..self }
    }

    /// Validates on `data`, by the mean `loss` of a batch.
    pub fn validate<D: Data>(self, data: &'a D, loss: impl Fn(&D::Batch) -> candle_core::Result<Tensor> + 'a) -> Self {
        let device = self.variables.runtime().device().clone();
        let measure = Measure::Loss(Box::new(move |indices| loss(&data.batch(indices, &device)?)));
        Self { validation: Some((data.samples(), measure)), ..self }
    }

    /// Validates on `data`, by the MSE, MAE and R² of the predictions and the targets that `predict` gives for a batch.
    pub fn validate_regression<D: Data>(
        self,
        data: &'a D,
        predict: impl Fn(&D::Batch) -> candle_core::Result<(Tensor, Tensor)> + 'a,
    ) -> Self {
        let device = self.variables.runtime().device().clone();
        let measure = Measure::Regression(Box::new(move |indices| predict(&data.batch(indices, &device)?)));
        Self { validation: Some((data.samples(), measure)), ..self }
    }

    /// Maps a regression's predictions and targets back to their real units. It gets f64 batches on the host.
    pub fn inverse_scaling(self, unscale: impl Fn(&Tensor) -> candle_core::Result<Tensor> + 'a) -> Self {
        Self { inverse_scaling: Some(Box::new(unscale)), ..self }
    }

    /// Asks for validation batches of this size, which is lowered if it is not safe. The default is automatic.
    pub fn validation_batch(self, samples: usize) -> Self {
        Self { validation_batch: Some(samples), ..self }
    }

    /// Calls `observer` as the fit goes on.
    pub fn on_progress(self, observer: impl FnMut(Progress) + 'a) -> Self {
        Self { observer: Box::new(observer), ..self }
    }

    /// Once `stop` is set, the fit takes one more step, which is spot checked, writes a checkpoint and returns.
    pub fn stop_when(self, stop: Arc<AtomicBool>) -> Self {
        Self { stop, ..self }
    }

    /// The processes that share the fit, whose runtimes are from [`Ranks::open_runtime`]. Without this, it joins any that
    /// a launcher started.
    pub fn ranks(self, ranks: &Ranks) -> Self {
        Self { ranks: Some(ranks.clone()), ..self }
    }

    /// Lowers the mean `loss` of batches of `data`.
    ///
    /// The variables end with the weights that are also written to `final`: the moving average if one is kept, and with
    /// `train.patience` the best. Before it returns an error, it saves the newest state that it can vouch for.
    pub fn train<D: Data>(
        mut self,
        data: &D,
        loss: impl Fn(&D::Batch) -> candle_core::Result<Tensor>,
    ) -> Result<Summary> {
        let ranks = self.ranks.take().map_or_else(|| Ranks::join(None), Ok)?;
        let device = self.variables.runtime().device().clone();
        let loss = |indices: &[usize]| loss(&data.batch(indices, &device)?);
        ranks.run(|| self.train_on(&ranks, count("training", data.samples())?, &loss))
    }

    fn train_on(
        mut self,
        ranks: &Ranks,
        samples: usize,
        loss: &dyn Fn(&[usize]) -> candle_core::Result<Tensor>,
    ) -> Result<Summary> {
        let validator = self.validator(ranks, samples, loss)?;
        let (mut task, options) = self.set_up(ranks, samples, loss, validator)?;
        let outcome = Job::run(&mut task, options, &mut |event| (self.observer)(Progress::of(event)))?;
        let history = &outcome.history;
        let mut validation = None;
        if !outcome.interrupted {
            // Rank 0 may still be writing the checkpoint that the others read.
            ranks.barrier()?;
            let checkpoint =
                (outcome.final_step != outcome.steps).then(|| Store::of_run(&self.out).path(outcome.final_step));
            task.parameters.set(&task.model(checkpoint.as_deref())?)?;
            validation = history.latest.iter().chain(&history.best).find(|figures| figures.step == outcome.final_step);
        }
        Ok(Summary {
            steps: outcome.steps,
            loss: history.loss,
            validation: validation.map(Validation::of),
            best: history.best.as_ref().map(Validation::of),
            stopped_early: outcome.stopped_early,
            interrupted: outcome.interrupted,
            model: outcome.model,
            runtime: task.runtime().report(),
        })
    }

    fn validator<'t>(
        &mut self,
        ranks: &Ranks,
        training_samples: usize,
        loss: &'t dyn Fn(&[usize]) -> candle_core::Result<Tensor>,
    ) -> Result<Validator<'t>>
    where
        'a: 't,
    {
        let (samples, measure) = match self.validation.take() {
            Some((samples, measure)) => (count("validation", samples)?, measure),
            None => {
                let notice = "there is no validation data, so the weights are judged on some of the training samples";
                ranks.notify(self.variables.runtime(), notice);
                let samples = training_samples.min(STAND_INS);
                let spread = move |index: &usize| index * training_samples / samples;
                let of_stand_ins = move |indices: &[usize]| loss(&indices.iter().map(spread).collect::<Vec<_>>());
                (samples, Measure::Loss(Box::new(of_stand_ins)))
            }
        };
        if self.inverse_scaling.is_some() && matches!(measure, Measure::Loss(_)) {
            return Err(Error::input("`inverse_scaling` needs `validate_regression`"));
        }
        let inverse_scaling = self.inverse_scaling.take();
        Ok(Validator { samples, measure, batch: self.validation_batch, inverse_scaling, has_noted_split: false.into() })
    }
}

fn count(set: &str, samples: candle_core::Result<usize>) -> Result<usize> {
    match samples {
        Ok(0) => Err(Error::input(format!("the {set} data holds no samples"))),
        Ok(samples) => Ok(samples),
        Err(cause) => Err(Error::input(Error::from(cause)).within(format!("the {set} data"))),
    }
}
