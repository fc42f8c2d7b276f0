//! From a fit's settings and its folder, new or resumed, to a task that is ready for its next step.

use candle_core::Tensor;
use sconce_runtime::parameters::Gradients;
use sconce_runtime::stream::{BatchPlan, Footprint};
use sconce_runtime::{Error, Result};

use super::Fit;
use super::order::Order;
use super::parameters::Parameters;
use super::task::{AutogradTask, Record};
use super::validation::Validator;
use crate::checkpoint::{Checkpoint, Store};
use crate::{
    Folder, Lock, LossScale, Optimizer, Options, Ranks, Reducer, Snapshot, Task, inherit_pins, note_changed_average,
};

impl Fit<'_> {
    pub(super) fn set_up<'t>(
        &self,
        ranks: &Ranks,
        samples: usize,
        loss: &'t dyn Fn(&[usize]) -> candle_core::Result<Tensor>,
        validator: Validator<'t>,
    ) -> Result<(AutogradTask<'t>, Options)> {
        let Self { variables, config, out, .. } = self;
        let runtime = variables.runtime();
        self.check(ranks, [samples, validator.samples])?;
        let parameters = Parameters::new(variables)?;
        let timeline = config.train.timeline(samples);
        let idle = config.optimizer.idle_settings("optimizer", timeline.steps, &timeline);
        for note in config.train.idle_settings().into_iter().chain(idle) {
            ranks.notify(runtime, note);
        }

        let lock = if ranks.is_first() { Some(self.claim()?) } else { None };
        let store = Store::of_run(out);
        let mut checkpoint: Option<Checkpoint<Record>> =
            store.resume_point(ranks, |warning| runtime.notify(warning))?;
        let earlier = checkpoint.as_ref().map(|checkpoint| &checkpoint.state.task);
        let earlier_micro_batch =
            earlier.filter(|record| record.ranks == ranks.size()).map(|record| record.micro_batch);
        let micro_batch = config.train.micro_batch.or(earlier_micro_batch).unwrap_or(usize::MAX);
        let micro_batch = micro_batch.min(config.train.batch.div_ceil(ranks.size()));
        let validation_has_changed = earlier.is_some_and(|record| record.validation_samples != validator.samples);
        let mut task = AutogradTask {
            config: config.clone(),
            timeline,
            gradients: Gradients::new(&parameters.weights)?,
            optimizer: Optimizer::new(&config.optimizer, &parameters.weights)?,
            parameters,
            reducer: Reducer::new(ranks, runtime)?,
            loss,
            validator,
            order: Order::new(samples, config.train.seed),
            share: ranks.share(config.train.batch),
            // What a sample costs is unknown, so the plan only halves after a failure.
            plan: BatchPlan::new(Some(micro_batch), &Footprint::new(1, 1), &ranks.limits(runtime)?)?,
            loss_scale: LossScale::INITIAL,
            step: 0,
        };
        match &mut checkpoint {
            Some(checkpoint) => self.take_over(checkpoint, &mut task, ranks)?,
            None if self.resume && out.join("final").exists() => {
                let out = out.display();
                return Err(Error::input(format!(
                    "the run in {out} has finished, and has no checkpoint left to go on from"
                )));
            }
            None => {}
        }

        let options = Options {
            train: config.train.clone(),
            timeline,
            ema: config.optimizer.ema,
            ranks: ranks.clone(),
            store,
            folder: lock.map(|lock| Folder::open(out, lock, &config.to_toml()?, task.step)).transpose()?,
            stop: self.stop.clone(),
            step: task.step,
            history: checkpoint.map(|checkpoint| checkpoint.state.history).unwrap_or_default(),
            validation_has_changed,
        };
        Ok((task, options))
    }

    /// `samples` counts the training and the validation data.
    fn check(&self, ranks: &Ranks, samples: [usize; 2]) -> Result<()> {
        self.config.validate()?;
        self.variables.runtime().check_pins()?;
        let (batch, size) = (self.config.train.batch, ranks.size());
        if batch < size {
            return Err(Error::input(format!(
                "`train.batch` is {batch}, which leaves some of the {size} ranks no sample"
            )));
        }
        match ranks.odd_one_out(|| Ok((self.config.to_toml()?, samples)))? {
            Some(rank) => Err(Error::input(format!("rank {rank} has another config or other data than rank 0"))),
            None => Ok(()),
        }
    }

    /// Locks the folder, which may hold a run only if that is to be resumed.
    fn claim(&self) -> Result<Lock> {
        let lock = Lock::take(&self.out)?;
        if !self.resume && Folder::holds_run(&self.out) {
            let error = Error::input(format!("{} already holds a run", self.out.display()));
            return Err(error.advise("Go on with it by `Fit::resume`, or choose another folder"));
        }
        Ok(lock)
    }

    fn take_over(
        &self,
        Checkpoint { path, state }: &mut Checkpoint<Record>,
        task: &mut AutogradTask,
        ranks: &Ranks,
    ) -> Result<()> {
        let runtime = self.variables.runtime();
        let notify = |notice: &str| ranks.notify(runtime, notice);
        self.config.train.require_same_run(&state.task.config.train)?;
        let networks = vec![task.parameters.read(path, state.step)?];
        let (saved_on, device) = (state.runtime.device, runtime.device_id());
        notify(&format!("resuming on {device} from {}, which was saved on {saved_on}", path.display()));
        let (was, is) = (state.task.samples, task.timeline.samples);
        if was != is {
            notify(&format!(
                "there were {was} training samples and there are {is}, so their order and an epoch's length change"
            ));
        }
        if let added @ 1.. = inherit_pins(runtime, &state.runtime) {
            notify(&format!("{added} modules stay in f32, as in the checkpoint"));
        }
        note_changed_average(state, [state.task.config.optimizer.ema, self.config.optimizer.ema], notify);
        task.restore(&Snapshot { step: state.step, loss_scale: state.loss_scale, networks })
    }
}
