//! Evaluates an ordinary candle model on millions of sequences, asked for as a single batch.
//!
//! ```text
//! cargo run --release --example stream_sequences [SEQUENCES]
//! ```
//!
//! At the default of 2,000,000, that batch is 30 times the grid limit of 65,535, and its attention scores alone have
//! nearly 2³² elements. The example names the limit that bound it, and fails unless small batches agree.

// This is somebody else's model, so it uses candle's own ops.
#![allow(clippy::disallowed_methods)]

use std::process::ExitCode;
use std::time::Instant;

use candle_core::{Device, Module, Tensor};
use candle_nn::{Conv1d, Conv1dConfig, Linear};
use sconce::runtime::stream::{RegressionMetrics, StreamReport, Streamer};
use sconce::runtime::{Error, Result, Rng};

const LENGTH: usize = 32;
const WIDTH: usize = 16;
const HEADS: usize = 2;
const SMALL_BATCH: usize = 500;
const TOLERANCE: f64 = 1e-5;

/// Conv1d, self-attention and a linear head: `(batch, 1, LENGTH)` to `(batch, 1)`.
struct Forecaster {
    conv: Conv1d,
    qkv: Linear,
    head: Linear,
}

impl Forecaster {
    fn random(rng: &mut Rng, device: &Device) -> Result<Self> {
        let mut weight = |shape: &[usize]| {
            let scale = (shape[1..].iter().product::<usize>() as f32).sqrt().recip();
            let values: Vec<f32> = (0..shape.iter().product()).map(|_| rng.normal() * scale).collect();
            Tensor::from_vec(values, shape, device)
        };
        Ok(Self {
            conv: Conv1d::new(weight(&[WIDTH, 1, 3])?, None, Conv1dConfig { padding: 1, ..Default::default() }),
            qkv: Linear::new(weight(&[3 * WIDTH, WIDTH])?, None),
            head: Linear::new(weight(&[1, WIDTH])?, None),
        })
    }
}

impl Module for Forecaster {
    fn forward(&self, sequences: &Tensor) -> candle_core::Result<Tensor> {
        let (batch, head_width) = (sequences.dim(0)?, WIDTH / HEADS);
        let tokens = self.conv.forward(sequences)?.relu()?.transpose(1, 2)?.contiguous()?;
        let qkv = self.qkv.forward(&tokens)?.reshape((batch, LENGTH, 3, HEADS, head_width))?;
        let part = |index| qkv.narrow(2, index, 1)?.squeeze(2)?.transpose(1, 2)?.contiguous();
        let scores = (part(0)?.matmul(&part(1)?.t()?)? / (head_width as f64).sqrt())?;
        let attended = candle_nn::ops::softmax_last_dim(&scores)?.matmul(&part(2)?)?;
        let tokens = (tokens + attended.transpose(1, 2)?.reshape((batch, LENGTH, WIDTH))?)?;
        self.head.forward(&tokens.mean(1)?)
    }
}

/// Random walks on the host, and the next value of each.
fn random_walks(count: usize, rng: &mut Rng) -> Result<(Tensor, Tensor)> {
    let (mut inputs, mut targets) = (Vec::new(), Vec::new());
    for _ in 0..count {
        let mut value = 0.0;
        let mut step = || {
            value += (rng.uniform() as f32 - 0.5) / 2.0;
            value
        };
        inputs.extend((0..LENGTH).map(|_| step()));
        targets.push(step());
    }
    Ok((Tensor::from_vec(inputs, (count, 1, LENGTH), &Device::Cpu)?, Tensor::from_vec(targets, count, &Device::Cpu)?))
}

/// The metrics, followed by every prediction.
fn results(streamer: &Streamer, inputs: &Tensor, targets: &Tensor) -> Result<(Vec<f64>, StreamReport)> {
    let start = Instant::now();
    let (RegressionMetrics { mse, mae, r2, .. }, report) = streamer.evaluate(inputs, targets)?;
    let r2 = r2.ok_or_else(|| Error::input("R² needs at least 2 sequences"))?;
    println!("{report}\n  MSE {mse:.8}  MAE {mae:.8}  R² {r2:.8}  in {:.2?}", start.elapsed());
    let mut values = vec![mse, mae, r2];
    streamer.predict(inputs, |batch| {
        values.extend(batch.flatten_all()?.to_vec1::<f32>()?.into_iter().map(f64::from));
        Ok(())
    })?;
    Ok((values, report))
}

fn run() -> Result<()> {
    let count = std::env::args().nth(1).map_or(Ok(2_000_000), |text| text.parse());
    let count = count.map_err(|_| Error::input("usage: stream_sequences [SEQUENCES]"))?;
    let device = Device::cuda_if_available(0)?;
    let mut rng = Rng::new(0);
    let model = Forecaster::random(&mut rng, &device)?;
    let (inputs, targets) = random_walks(count, &mut rng)?;

    println!("Asking for one batch of {count} on {:?}", device.location());
    let (whole, report) = results(&Streamer::new(&model, &device).batch(count), &inputs, &targets)?;
    for limit in &report.exceeded {
        println!("  the request was past {limit}");
    }
    let (small, _) = results(&Streamer::new(&model, &device).batch(SMALL_BATCH), &inputs, &targets)?;

    let gaps = whole.iter().zip(&small).map(|(a, b)| (a - b).abs() / b.abs().max(1.0));
    let worst = gaps.max_by(f64::total_cmp).unwrap_or(f64::NAN);
    if whole.len() == small.len() && worst <= TOLERANCE {
        println!("The metrics and all {count} predictions agree: the largest difference is {worst:.1e}");
        Ok(())
    } else {
        Err(Error::failed(format!("the two batch sizes differ by {worst:.1e}, more than {TOLERANCE:.0e}")))
    }
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
