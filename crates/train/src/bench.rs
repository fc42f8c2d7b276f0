//! Times training steps on random weights and images that are already on the device.

use std::time::Instant;

use sconce_models::vision::{Architecture, Blueprint, EncoderConfig, Family, Stack, Task, Trainable};
use sconce_runtime::{Error, Result, Rng, Runtime};
use serde::Serialize;

use crate::config::Config;
use crate::trainer::Critics;
use crate::{Ranks, Trainer};

/// The figures of `benchmarks/torch_peer.py`, under the same names.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Timing {
    /// The mean, with the steps that were spot checked. The peer reports a median.
    pub ms_per_step: f64,
    /// Images trained on each second.
    pub images_per_s: f64,
    /// Matrix arithmetic, without what is recomputed. With LPIPS or a discriminator, all that the dispatch counted.
    pub tflops: f64,
    /// The most GPU memory that tensors held.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_gib: Option<f64>,
    /// The images in one pass.
    pub micro_batch: usize,
    /// The last step's loss.
    pub loss: f64,
    /// If it was asked for, each kernel's calls and milliseconds in one more step, slowest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub profile: Vec<(String, usize, f64)>,
}

/// An RAE decoder of `size` on 256 latents of width 768. An encoder with no blocks makes them, at a small extra cost.
pub fn decoder(size: &str) -> Result<(Blueprint, Trainable)> {
    let mut encoder = EncoderConfig::mae(Stack::preset("B")?);
    encoder.stack.layers = 0;
    let mut architecture = Architecture::rae(encoder, Stack::preset(size)?);
    if let Task::Rae { noise, .. } = &mut architecture.task {
        *noise = 0.0;
    }
    Ok((Blueprint::fresh(architecture), Trainable::Decoder))
}

/// An RAE decoder of `size` on an encoder shaped like DINOv2-base with registers. It turns on every phase of RAE's
/// recipe in `config`.
pub fn recipe(size: &str, config: &mut Config) -> Result<(Blueprint, Trainable)> {
    (config.lpips.weight, config.gan.weight, config.optimizer.ema) = (1.0, 0.75, 0.9978);
    config.discriminator.optimizer.lr = config.optimizer.lr;
    let mut encoder = EncoderConfig::mae(Stack::preset("B")?);
    (encoder.family, encoder.patch, encoder.registers) = (Family::Dinov2WithRegisters, 14, 4);
    Ok((Blueprint::fresh(Architecture::rae(encoder, Stack::preset(size)?)), Trainable::Decoder))
}

/// ViT-MAE pre-training with an encoder of `size`.
pub fn mae(size: &str) -> Result<(Blueprint, Trainable)> {
    Ok((
        Blueprint::fresh(Architecture::mae(EncoderConfig::mae(Stack::preset(size)?), Stack::preset("S")?)),
        Trainable::Everything,
    ))
}

/// The operations of one image's matrix products, forward and backward.
pub(crate) fn flops_per_image(architecture: &Architecture, trainable: Trainable) -> f64 {
    let blocks = |stack: Stack, tokens: usize| {
        tokens * stack.layers * (4 * stack.width.pow(2) + 2 * stack.width * stack.mlp + 2 * tokens * stack.width)
    };
    let (encoder, decoder, patches, seen) =
        (&architecture.encoder, architecture.decoder, architecture.patches(), architecture.visible_patches());
    let encoding =
        blocks(encoder.stack, 1 + encoder.registers + seen) + seen * 3 * encoder.patch.pow(2) * encoder.stack.width;
    let decoding = blocks(decoder, 1 + patches)
        + (seen * encoder.stack.width + 3 * architecture.image_size().pow(2)) * decoder.width;
    (6 * decoding + if trainable == Trainable::Everything { 6 } else { 2 } * encoding) as f64
}

/// Times `steps` steps after a warm-up, as `config` says. LPIPS and the discriminator get random weights.
pub fn time(
    runtime: &Runtime,
    (blueprint, trainable): &(Blueprint, Trainable),
    config: &Config,
    steps: u64,
    profile: bool,
) -> Result<Timing> {
    let (warm_up, batch) = (if runtime.device().is_cpu() { 1 } else { 3 }, config.train.batch);
    if steps == 0 {
        return Err(Error::input("a benchmark needs at least one step"));
    }
    let model = blueprint.build(runtime, *trainable, config.train.seed)?;
    let mut timed = config.clone();
    timed.train.steps = Some(steps.saturating_add(warm_up));
    let mut trainer = Trainer::with_critics(model, &timed, batch, &Ranks::default(), Critics::Random)?;
    runtime.check_pins()?;
    let mut rng = Rng::new(config.train.seed);
    let model = trainer.model();
    let images =
        model.upload(&(0..batch * 3 * model.image_size().pow(2)).map(|_| rng.bits() as u8).collect::<Vec<_>>())?;
    let mut loss = f64::NAN;
    let mut run = |steps: u64, checked: &dyn Fn(u64) -> bool| {
        let start = Instant::now();
        (1..=steps).try_for_each(|step| {
            trainer.step_with(&images, &trainer.noise(batch), checked(step)).map(|step| loss = step.loss)
        })?;
        runtime.synchronize().map(|()| start.elapsed().as_secs_f64() / steps as f64)
    };
    run(warm_up, &|step| step == 1)?;
    // The first of each period, so that a short benchmark has more than its share of checks and never less.
    let flops_before = runtime.flops();
    let seconds =
        run(steps, &|step| config.train.check_every > 0 && (step - 1).is_multiple_of(config.train.check_every))?;
    let flops = match config.lpips.weight + config.gan.weight > 0.0 {
        true => (runtime.flops() - flops_before) as f64 / steps as f64 / batch as f64,
        false => flops_per_image(&blueprint.architecture, *trainable),
    };
    let kernels = if profile { runtime.profile(|| run(1, &|_| false).map(drop))? } else { Vec::new() };
    let mut profile: Vec<_> =
        kernels.into_iter().map(|(name, calls, time)| (name, calls, 1e3 * time.as_secs_f64())).collect();
    profile.sort_by(|a, b| b.2.total_cmp(&a.2));
    let images_per_s = batch as f64 / seconds;
    Ok(Timing {
        ms_per_step: 1e3 * seconds,
        images_per_s,
        tflops: flops * images_per_s / 1e12,
        peak_gib: runtime.peak_bytes().map(|bytes| bytes as f64 / f64::from(1 << 30)),
        micro_batch: trainer.micro_batch(),
        loss,
        profile,
    })
}
