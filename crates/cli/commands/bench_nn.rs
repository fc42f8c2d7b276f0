//! `bench decoder`'s work, as a user of the library would write it.

use std::time::Instant;

use sconce::candle::{self, Device, Module, Tensor};
use sconce::fit::{Config, Data, Fit, Progress, Span};
use sconce::models::vision::Stack;
use sconce::runtime::Rng;
use sconce::{Error, Result, nn};
use serde_json::json;

use crate::common::Common;
use crate::console::{Console, with_runtime};

/// A class token and 256 latents, each as wide as a patch of 16 by 16 pixels.
const TOKENS: usize = 257;
const LATENT: usize = 768;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sconce bench nn --size B --batch 64")]
pub struct Args {
    /// S, B, L or XL
    #[arg(long, default_value = "S")]
    size: String,
    /// Images in a step
    #[arg(long, default_value_t = 1, value_name = "N")]
    batch: usize,
    /// Steps to time [default: 20 on a GPU, 5 on the CPU]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 32))]
    steps: Option<u64>,
}

struct Block {
    norm1: nn::LayerNorm,
    attention: nn::SelfAttention,
    norm2: nn::LayerNorm,
    mlp: nn::Mlp,
}

struct Decoder {
    embed: nn::Linear,
    blocks: Vec<Block>,
    norm: nn::LayerNorm,
    head: nn::Linear,
}

impl Decoder {
    fn new(stack: Stack, weights: nn::VarBuilder) -> candle::Result<Self> {
        let Stack { width, layers, heads, mlp, epsilon, .. } = stack;
        let mut blocks = Vec::new();
        for index in 0..layers {
            let weights = weights.pp("blocks").pp(index);
            blocks.push(Block {
                norm1: nn::layer_norm(width, epsilon, weights.pp("norm1"))?,
                attention: nn::self_attention(width, heads, weights.pp("attn"))?,
                norm2: nn::layer_norm(width, epsilon, weights.pp("norm2"))?,
                mlp: nn::mlp(width, mlp, weights.pp("mlp"))?,
            });
        }
        Ok(Self {
            embed: nn::linear(LATENT, width, weights.pp("embed"))?,
            blocks,
            norm: nn::layer_norm(width, epsilon, weights.pp("norm"))?,
            head: nn::linear(width, LATENT, weights.pp("head"))?,
        })
    }
}

impl Module for Decoder {
    fn forward(&self, latents: &Tensor) -> candle::Result<Tensor> {
        let mut x = self.embed.forward(latents)?;
        for block in &self.blocks {
            x = block.attention.forward_residual(&x, &block.norm1, &nn::Mask::default())?;
            x = block.mlp.forward_residual(&x, &block.norm2)?;
        }
        self.head.forward(&self.norm.forward(&x)?)
    }
}

/// One batch of latents and targets, which stays on the device as the peer's does.
struct Resident([Tensor; 2]);

impl Data for Resident {
    type Batch = [Tensor; 2];

    fn samples(&self) -> candle::Result<usize> {
        self.0[0].dim(0)
    }

    fn batch(&self, indices: &[usize], device: &Device) -> candle::Result<[Tensor; 2]> {
        // The order within a whole batch makes no difference.
        if indices.len() == self.samples()? {
            return Ok(self.0.clone());
        }
        let [latents, targets] = &self.0;
        Ok([latents.batch(indices, device)?, targets.batch(indices, device)?])
    }
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    let Args { size, batch, .. } = args;
    let stack = Stack::preset(size)?;
    if !(1..=4096).contains(batch) {
        return Err(Error::input(format!("`--batch` is {batch}, and must be 1 to 4,096")));
    }
    let runtime = common.runtime_options(console)?.open()?;
    let (warm_up, default_steps) = if runtime.device().is_cpu() { (1, 5) } else { (3, 20) };
    let steps = args.steps.unwrap_or(default_steps);
    let mut config = Config::default();
    config.train.seed = common.seed.unwrap_or_default();
    config.train.batch = *batch;
    config.train.steps = Some(warm_up + steps);
    config.train.validate_every = Span::Steps(0);
    config.train.checkpoint_every = Span::Steps(0);
    config.optimizer.lr = 1e-5;

    let variables = nn::Variables::new(&runtime, config.train.seed);
    let model = Decoder::new(stack, variables.builder())?;
    let mut rng = Rng::new(config.train.seed);
    let mut random = || {
        let values = (0..batch * TOKENS * LATENT).map(|_| rng.normal()).collect();
        Tensor::from_vec(values, (*batch, TOKENS, LATENT), runtime.device())
    };
    let data = Resident([random()?, random()?]);
    let one_image = Resident(data.batch(&[0], runtime.device())?);
    let loss = |[latents, targets]: &[Tensor; 2]| (model.forward(latents)? - targets)?.abs()?.mean_all();

    let folder = tempfile::tempdir().map_err(|cause| Error::writing(&std::env::temp_dir(), cause))?;
    let mut ends = Vec::new();
    let mut peak_bytes = None;
    let summary = Fit::new(&variables, config, folder.path())
        .validate(&one_image, loss)
        .on_progress(|progress| {
            if matches!(progress, Progress::Stepped(step) if step.step == warm_up || step.step == warm_up + steps) {
                ends.push(runtime.synchronize().map(|()| Instant::now()));
                // Validation measures its own batches, which resets this.
                peak_bytes = runtime.peak_bytes();
            }
        })
        .train(&data, loss)?;
    let ends = ends.into_iter().collect::<Result<Vec<_>>>()?;
    let seconds = (ends[ends.len() - 1] - ends[0]).as_secs_f64() / steps as f64;

    let (ms_per_step, images_per_s) = (1e3 * seconds, *batch as f64 / seconds);
    let device = runtime.device_name();
    let mut figures = json!({
        "job": "nn", "size": size, "batch": batch, "device": device,
        "ms_per_step": ms_per_step, "images_per_s": images_per_s, "loss": summary.loss,
    });
    if let Some(bytes) = peak_bytes {
        figures["peak_gib"] = json!(bytes as f64 / f64::from(1 << 30));
    }
    let precision = runtime.precision();
    console.result(
        with_runtime(&figures, &runtime),
        format_args!(
            "nn {size}, batch {batch}, {precision} on {device}: {images_per_s:.2} images/s, {ms_per_step:.1} ms a step"
        ),
    );
    Ok(0)
}
