//! Trains a forecaster that is made of a convolution and attention. Run it again, and it resumes.
//!
//! ```text
//! cargo run --release --example forecast -- runs/forecast [--dtype bf16] [--inject-fault SPEC] [--validate N]
//! ```

use std::time::Duration;

use candle_core::{D, Device, Module, Tensor};
use sconce::fit::{Config, Data, Fit, Ranks};
use sconce::runtime::Rng;
use sconce::{Error, Result, Runtime, Supervisor, nn};

const CONFIG: &str = "train = { steps = 600, batch = 64, validate_every = 200, checkpoint_every = 50, patience = 2 }
                      optimizer = { lr = 5e-3, clip = 1.0, weight_decay = 0.01 }";

fn main() -> Result<()> {
    Supervisor::new().hang_timeout(Duration::from_secs(10)).start()?;
    let mut arguments = std::env::args().skip(1);
    let out = arguments.next().filter(|out| !out.starts_with('-')).ok_or(Error::input("OUT_DIR must come first"))?;
    let mut options = Runtime::options().probe_in_child(true).on_notice(|notice| eprintln!("note: {notice}"));
    let mut val = Sensor { seed: 1, sequences: 2_000 };
    while let Some(flag) = arguments.next() {
        match (flag.as_str(), arguments.next()) {
            ("--dtype", Some(dtype)) => options = options.precision(dtype.parse()?),
            ("--inject-fault", Some(fault)) => options = options.inject_fault(fault.parse()?),
            ("--validate", Some(count)) => val.sequences = count.parse().map_err(Error::input)?,
            _ => return Err(Error::input(format!("`{flag}` is unknown, or lacks its value"))),
        }
    }
    let ranks = Ranks::join(None)?;
    let variables = nn::Variables::new(&ranks.open_runtime(options)?, 0);
    let model = Forecaster::new(variables.builder())?;
    let summary = Fit::new(&variables, Config::from_toml(CONFIG)?, out)
        .resume(true)
        .ranks(&ranks)
        .validate_regression(&val, |(x, y)| Ok((model.forward(x)?, y.clone())))
        .validation_batch(val.sequences)
        .inverse_scaling(|scaled| scaled.affine(SPREAD, LEVEL))
        .train(&Sensor { seed: 0, sequences: 50_000 }, |(x, y)| candle_nn::loss::mse(&model.forward(x)?, y))?;
    if let Some(figures) = summary.validation.filter(|_| ranks.is_first()) {
        println!("{}", serde_json::json!({ "mae": figures.mae, "r2": figures.r2, "runtime": summary.runtime }));
    }
    Ok(())
}

/// The readings that a forecast is made from, and the width of the model.
const WINDOW: usize = 24;
const WIDTH: usize = 32;

struct Forecaster {
    conv: nn::Conv1d,
    positions: Tensor,
    norm1: nn::LayerNorm,
    attention: nn::SelfAttention,
    norm2: nn::LayerNorm,
    mlp: nn::Mlp,
    head: nn::Linear,
}

impl Forecaster {
    fn new(weights: nn::VarBuilder) -> candle_core::Result<Self> {
        let same_length = nn::Conv1dConfig { padding: 2, ..Default::default() };
        let small = candle_nn::Init::Randn { mean: 0.0, stdev: 0.1 };
        Ok(Self {
            conv: nn::conv1d(1, WIDTH, 5, same_length, weights.pp("conv"))?,
            positions: weights.get_with_hints((WINDOW, WIDTH), "positions", small)?,
            norm1: nn::layer_norm(WIDTH, 1e-5, weights.pp("norm1"))?,
            attention: nn::self_attention(WIDTH, 2, weights.pp("attention"))?,
            norm2: nn::layer_norm(WIDTH, 1e-5, weights.pp("norm2"))?,
            mlp: nn::mlp(WIDTH, 2 * WIDTH, weights.pp("mlp"))?,
            head: nn::linear(WIDTH, 1, weights.pp("head"))?,
        })
    }
}

impl Module for Forecaster {
    /// From `[batch, WINDOW]` readings to the next one.
    fn forward(&self, readings: &Tensor) -> candle_core::Result<Tensor> {
        let x = self.conv.forward(&readings.unsqueeze(1)?)?.t()?.broadcast_add(&self.positions)?;
        let x = (self.attention.forward(&self.norm1.forward(&x)?)? + x)?;
        let last = x.narrow(1, WINDOW - 1, 1)?.squeeze(1)?;
        let last = (self.mlp.forward(&self.norm2.forward(&last)?)? + last)?;
        self.head.forward(&last)?.squeeze(D::Minus1)
    }
}

/// A scaled reading of 0 stands for this many degrees, and one of 1 for this many more.
const LEVEL: f64 = 15.0;
const SPREAD: f64 = 8.0;

/// Made-up temperatures: a noisy cycle with its own period, phase and size in each sequence.
struct Sensor {
    seed: u64,
    sequences: usize,
}

impl Data for Sensor {
    /// The scaled readings, and the one after them.
    type Batch = (Tensor, Tensor);

    fn samples(&self) -> candle_core::Result<usize> {
        Ok(self.sequences)
    }

    fn batch(&self, indices: &[usize], device: &Device) -> candle_core::Result<Self::Batch> {
        let mut readings = Vec::new();
        for index in indices {
            let mut rng = Rng::new(self.seed).fork(*index as u64);
            let [rate, phase, size] = [(); 3].map(|()| rng.uniform() as f32);
            for time in 0..=WINDOW {
                let angle = (0.2 + 0.6 * rate) * time as f32 + std::f32::consts::TAU * phase;
                readings.push((0.5 + size) * angle.sin() + 0.05 * rng.normal());
            }
        }
        let readings = Tensor::from_vec(readings, (indices.len(), WINDOW + 1), device)?;
        Ok((readings.narrow(1, 0, WINDOW)?, readings.narrow(1, WINDOW, 1)?.squeeze(1)?))
    }
}
