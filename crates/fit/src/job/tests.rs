//! The loop on a task that has no images: fitting a line. `tests/cli` has it on the real ones.

use std::fs;

use candle_core::{Device, Tensor};
use sconce_runtime::parameters::{Init, Layout, Weights};
use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, Runtime};

use super::*;
use crate::checkpoint::{Checkpoint, Contents, OPTIMIZER, WEIGHTS};
use crate::settings::{OptimizerConfig, Span};
use crate::{Lock, LossScale, NetworkState, Optimizer, Scores, Snapshot};

/// Learns `y = 3 x`, and is validated on `y = val_slope x`.
struct Line {
    weights: Weights,
    optimizer: Optimizer,
    step: u64,
    val_slope: f64,
    data_ends_after: u64,
}

#[derive(Serialize)]
struct Figures {
    loss: f64,
}

impl StepFigures for Figures {
    fn loss(&self) -> f64 {
        self.loss
    }
}

#[derive(Serialize, Deserialize)]
struct Record {
    val_slope: f64,
}

fn first(values: &Tensor) -> Result<f64> {
    Ok(values.to_vec1::<f32>()?[0].into())
}

impl Line {
    fn new(val_slope: f64) -> Self {
        let runtime = Runtime::options().device("cpu".parse().unwrap()).open().unwrap();
        let mut layout = Layout::default();
        layout.trainable = true;
        layout.add("slope".into(), &[1], Init::Constant(0.0));
        let weights = Weights::new(runtime.site("line"), layout, |_| Ok(Tensor::new(&[0f32], &Device::Cpu)?)).unwrap();
        let optimizer = Optimizer::new(&OptimizerConfig::default(), &weights).unwrap();
        Self { weights, optimizer, step: 0, val_slope, data_ends_after: u64::MAX }
    }

    /// Goes on from any checkpoint in `out`.
    fn fit(&mut self, out: &Path, patience: u64) -> Result<Outcome> {
        let store = Store::of_run(out);
        let mut history = History::default();
        if let Some(Checkpoint::<Record> { path, state }) = store.resume_point(&Ranks::default(), drop)? {
            let [weights, moments] = [WEIGHTS, OPTIMIZER].map(|name| WeightFile::open(path.join(name)).unwrap());
            let networks = vec![NetworkState::read(&self.weights, &weights, &moments, state.step)?];
            self.restore(&Snapshot { step: state.step, loss_scale: state.loss_scale, networks })?;
            history = state.history;
        }
        let train = TrainConfig { steps: Some(40), validate_every: Span::Steps(5), patience, ..TrainConfig::default() };
        let options = Options {
            timeline: train.timeline(1),
            train,
            ema: 0.0,
            ranks: Ranks::default(),
            store,
            folder: Some(Folder::open(out, Lock::take(out)?, "", self.step)?),
            stop: Arc::default(),
            step: self.step,
            history,
            validation_has_changed: false,
        };
        Job::run(self, options, &mut |_| ())
    }
}

impl Task for Line {
    const SAMPLES: &'static str = "points";

    type Batch = f64;
    type Step = Figures;
    type Model = f64;
    type Record = Record;

    fn runtime(&self) -> &Runtime {
        self.weights.site().runtime()
    }

    fn next_batch(&mut self) -> Result<f64> {
        if self.step == self.data_ends_after {
            return Err(Error::input("no more points"));
        }
        Ok(1.0 + 0.1 * (self.step % 3) as f64)
    }

    fn step(&mut self, x: &f64, _spot_check: bool) -> Result<Figures> {
        let error = (self.model(None)? - 3.0) * x;
        let grad = 2.0 * error * x;
        let gradients = self.weights.zeros_like_trained()?;
        gradients.slice_set(&Tensor::new(&[grad as f32], &Device::Cpu)?, 0, 0)?;
        self.step += 1;
        self.optimizer.update(&self.weights, &gradients, (1.0, grad.abs()), self.step, 0.1)?;
        Ok(Figures { loss: error * error })
    }

    fn snapshot(&self) -> Result<Snapshot> {
        let networks = vec![NetworkState::of(&self.weights, &self.optimizer, self.step)?];
        Ok(Snapshot { step: self.step, loss_scale: LossScale::INITIAL, networks })
    }

    fn restore(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.step = snapshot.step;
        snapshot.networks[0].restore(&self.weights, &self.optimizer)
    }

    fn contents(&self, snapshot: &Snapshot) -> Result<Contents<Record>> {
        Ok(Contents {
            record: Record { val_slope: self.val_slope },
            weights: snapshot.networks[0].named_weights(&self.weights)?,
            optimizer: snapshot.networks[0].named_moments(&self.weights)?,
        })
    }

    fn model(&self, checkpoint: Option<&Path>) -> Result<f64> {
        match checkpoint {
            Some(path) => first(&WeightFile::open(path.join(WEIGHTS))?.load("model.slope", &Device::Cpu)?),
            None => first(self.weights.trained()),
        }
    }

    fn validate(&mut self, slope: &f64) -> Result<Scores> {
        let error = slope - self.val_slope;
        Ok(Scores { loss: error * error, metrics: [("mae".into(), error.abs())].into(), picture: None })
    }

    fn export(&self, slope: &f64, folder: &Path) -> Result<()> {
        fs::write(folder, slope.to_string()).map_err(Error::failed)
    }
}

fn logged(out: &Path, name: &str) -> Vec<f64> {
    let text = fs::read_to_string(out.join("metrics.jsonl")).unwrap();
    text.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()[name].as_f64()).collect()
}

#[test]
fn a_job_that_fails_is_saved_and_resumes_to_the_same_losses() {
    let [whole, broken] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let outcome = Line::new(3.0).fit(whole.path(), 0).unwrap();
    assert!(outcome.history.loss < 0.1 && outcome.steps == 40, "{}", outcome.history.loss);
    assert_eq!(logged(whole.path(), "val_mae").len(), 8);
    assert_eq!(logged(whole.path(), "points_per_s").len(), 40);

    let error = Line { data_ends_after: 13, ..Line::new(3.0) }.fit(broken.path(), 0).err().unwrap();
    assert_eq!(error.to_string(), "no more points");
    assert_eq!(Store::of_run(broken.path()).list().last().unwrap().0, 13);
    Line::new(3.0).fit(broken.path(), 0).unwrap();
    assert_eq!(logged(broken.path(), "loss"), logged(whole.path(), "loss"));
}

#[test]
fn early_stopping_exports_the_best_weights() {
    // Each step adds about 0.1, so the slope passes 1 near step 10 on its way to 3.
    let out = tempfile::tempdir().unwrap();
    let outcome = Line::new(1.0).fit(out.path(), 2).unwrap();
    let best = outcome.history.best.unwrap();
    assert_eq!((outcome.stopped_early, outcome.steps, best.step), (true, 20, 10));
    let exported: f64 = fs::read_to_string(outcome.model.unwrap()).unwrap().parse().unwrap();
    assert_eq!((exported - 1.0).abs(), best.metrics["mae"]);
}
