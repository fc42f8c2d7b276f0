//! Variables, data and a loss under candle's autograd, as a task of the training loop.

use std::ops::Range;
use std::path::Path;

use candle_core::Tensor;
use sconce_formats::staged::StagedFolder;
use sconce_runtime::parameters::Gradients;
use sconce_runtime::stream::BatchPlan;
use sconce_runtime::weights::write_safetensors;
use sconce_runtime::{Error, ErrorKind, Precision, Result, Runtime};
use serde::{Deserialize, Serialize};

use super::order::Order;
use super::parameters::{Parameters, Values};
use super::validation::{Validator, one_number};
use super::{Config, Step};
use crate::checkpoint::{Checkpoint, Contents, WEIGHTS};
use crate::settings::Timeline;
use crate::{LossScale, NetworkState, Optimizer, Reducer, Retry, Scores, Snapshot, Task};

/// A fit's part of the manifest.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) config: Config,
    pub(super) samples: usize,
    pub(super) validation_samples: usize,
    /// These two decide the order of sums, and so the last bits of a result.
    pub(super) micro_batch: usize,
    pub(super) ranks: usize,
}

pub(super) struct AutogradTask<'a> {
    pub(super) config: Config,
    pub(super) timeline: Timeline,
    pub(super) parameters: Parameters,
    pub(super) gradients: Gradients,
    pub(super) optimizer: Optimizer,
    pub(super) reducer: Reducer,
    /// The mean loss of the training samples with some indices.
    pub(super) loss: &'a dyn Fn(&[usize]) -> candle_core::Result<Tensor>,
    pub(super) validator: Validator<'a>,
    pub(super) order: Order,
    /// This rank's part of `train.batch`.
    pub(super) share: Range<usize>,
    pub(super) plan: BatchPlan,
    pub(super) loss_scale: LossScale,
    pub(super) step: u64,
}

impl AutogradTask<'_> {
    fn scale(&self) -> f64 {
        if self.runtime().precision() == Precision::F16 { self.loss_scale.factor } else { 1.0 }
    }

    /// Fills the gradients over all ranks, and returns the batch's loss and their norm.
    fn differentiate(&mut self, indices: &[usize], spot_check: bool) -> Result<(f64, f64)> {
        let scale = self.scale();
        let Self { parameters, gradients, reducer, loss, timeline, plan, .. } = self;
        let site = parameters.weights.site();
        let guard =
            site.runtime().guard().spot_check_with_rollback(spot_check).loss_scaled(scale > 1.0).checks_result();
        // Even parts, so that the last one is not a new and slow shape.
        let each = indices.len().div_ceil(indices.len().div_ceil(plan.batch()));
        let (own_part, scaled_norm) = reducer.backward(guard, gradients, |gradients| {
            let mut own_part = 0.0;
            for micro_batch in indices.chunks(each) {
                let share = micro_batch.len() as f64 / timeline.batch as f64;
                let mean = one_number(loss(micro_batch)?)?;
                parameters.accumulate(&(&mean * (share * scale))?.backward()?, gradients)?;
                own_part += share * f64::from(site.download(&mean.detach())?[0]);
            }
            parameters.require_gradients(gradients)?;
            if !own_part.is_finite() {
                return Err(Error::new(ErrorKind::NonFinite, format!("the loss is {own_part}")));
            }
            Ok(own_part)
        })?;
        let mut loss = [own_part];
        reducer.ranks().sum(&mut loss)?;
        Ok((loss[0], scaled_norm / scale))
    }
}

impl Task for AutogradTask<'_> {
    const SAMPLES: &'static str = "samples";
    const MAXIMISED: &'static [&'static str] = &["r2"];

    /// The indices of the samples. They are fetched a micro-batch at a time.
    type Batch = Vec<usize>;
    type Step = Step;
    type Model = Values;
    type Record = Record;

    fn runtime(&self) -> &Runtime {
        self.parameters.weights.site().runtime()
    }

    fn next_batch(&mut self) -> Result<Vec<usize>> {
        let first = self.step * self.timeline.batch as u64;
        Ok(self.share.clone().map(|slot| self.order.sample_at(first + slot as u64)).collect())
    }

    fn step(&mut self, indices: &Vec<usize>, spot_check: bool) -> Result<Step> {
        let step = self.step + 1;
        let ranks = self.reducer.ranks().clone();
        let runtime = self.runtime().clone();
        let (loss, grad_norm) = loop {
            match ranks.together(|| self.differentiate(indices, spot_check)) {
                Ok(figures) => break figures,
                Err(error) => Retry { loss_scale: &mut self.loss_scale, plan: &mut self.plan, step }
                    .after(error, &ranks, &runtime)?,
            }
        };
        let lr = self.optimizer.config.rate(step, &self.timeline);
        self.optimizer.update(
            &self.parameters.weights,
            self.gradients.complete()?,
            (self.scale(), grad_norm),
            step,
            lr,
        )?;
        self.parameters.publish()?;
        self.step = step;
        if runtime.precision() == Precision::F16 {
            self.loss_scale.count_clean_step();
        }
        Ok(Step { step, loss, lr, grad_norm })
    }

    fn snapshot(&self) -> Result<Snapshot> {
        let weights = &self.parameters.weights;
        self.parameters.collect_frozen()?;
        let network = NetworkState::of(weights, &self.optimizer, self.step)?.with_buffers(weights)?;
        Ok(Snapshot { step: self.step, loss_scale: self.loss_scale, networks: vec![network] })
    }

    fn restore(&mut self, snapshot: &Snapshot) -> Result<()> {
        let weights = &self.parameters.weights;
        snapshot.networks[0].restore(weights, &self.optimizer)?;
        self.parameters.set(&Values { trained: weights.trained().clone(), frozen: Some(weights.frozen().clone()) })?;
        self.step = snapshot.step;
        self.loss_scale = snapshot.loss_scale;
        Ok(())
    }

    fn contents(&self, snapshot: &Snapshot) -> Result<Contents<Record>> {
        let record = Record {
            config: self.config.clone(),
            samples: self.timeline.samples,
            validation_samples: self.validator.samples,
            micro_batch: self.plan.batch(),
            ranks: self.reducer.ranks().size(),
        };
        let (network, like) = (&snapshot.networks[0], &self.parameters.weights);
        Ok(Contents { record, weights: network.named_weights(like)?, optimizer: network.named_moments(like)? })
    }

    fn model(&self, checkpoint: Option<&Path>) -> Result<Values> {
        let Some(path) = checkpoint else {
            let trained = self.optimizer.average.as_ref().unwrap_or(self.parameters.weights.trained());
            return Ok(Values { trained: trained.clone(), frozen: Some(self.parameters.collect_frozen()?) });
        };
        let state = self.parameters.read(path, Checkpoint::<Record>::open(path)?.state.step)?;
        Ok(Values { trained: state.average.unwrap_or(state.weights), frozen: state.buffers })
    }

    fn validate(&mut self, model: &Values) -> Result<Scores> {
        let frozen = self.parameters.collect_frozen()?;
        self.parameters.set(model)?;
        let scores = self.validator.score(self.runtime(), self.reducer.ranks());
        self.parameters.set(&Values { trained: self.parameters.weights.trained().clone(), frozen: Some(frozen) })?;
        scores.map_err(|error| error.within("validation"))
    }

    fn export(&self, model: &Values, folder: &Path) -> Result<()> {
        let staging = StagedFolder::create(&folder.with_file_name(".final.partial"))?;
        write_safetensors(staging.path().join(WEIGHTS), &self.parameters.named(model)?, &[("format", "pt")])?;
        staging.publish(folder)
    }
}
