use sconce::models::vision::Resolution;
use sconce::train::bench;
use sconce::train::config::{Config, ModelConfig};
use sconce::{Error, Result};
use serde_json::json;

use crate::common::Common;
use crate::console::{Console, table, with_runtime};

#[derive(clap::Subcommand)]
pub enum Job {
    /// Train an RAE decoder on 256 latents an image
    Decoder(Training),
    /// Train an RAE decoder with its encoder, LPIPS and the discriminator
    Recipe(Training),
    /// Pre-train ViT-MAE
    Mae(Training),
    /// Train the same decoder, written with the public layers and `sconce::fit`
    Nn(super::bench_nn::Args),
    /// Generate with Qwen3
    Qwen3(super::bench_qwen3::Args),
    /// Serve Qwen3 to clients that send a file of requests over HTTP
    Serve(super::bench_serve::Args),
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sconce bench decoder --size XL --batch 64")]
pub struct Training {
    /// S, B, L or XL: the decoder's size, or ViT-MAE's encoder's [default: S for a decoder, B for ViT-MAE]
    #[arg(long)]
    size: Option<String>,
    /// Images in a step
    #[arg(long, default_value_t = 1, value_name = "N")]
    batch: usize,
    /// The side of the images, with position tables interpolated [default: the model's own]
    #[arg(long, value_name = "PIXELS")]
    image_size: Option<usize>,
    /// Steps to time [default: 20 on a GPU, 5 on the CPU]
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// On a GPU, also show where a step's time goes
    #[arg(long)]
    profile: bool,
    /// Override a key of a training config, such as train.recompute=true. Keys of [model] replace the job's own model
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

pub fn run(job: &Job, common: &Common, console: &Console) -> Result<u8> {
    match job {
        Job::Decoder(args) => training("decoder", args, common, console),
        Job::Recipe(args) => training("recipe", args, common, console),
        Job::Mae(args) => training("mae", args, common, console),
        Job::Nn(args) => super::bench_nn::run(args, common, console),
        Job::Qwen3(args) => super::bench_qwen3::run(args, common, console),
        Job::Serve(args) => super::bench_serve::run(args, common, console),
    }
}

fn training(job: &str, args: &Training, common: &Common, console: &Console) -> Result<u8> {
    let size = args.size.as_deref().unwrap_or(if job == "mae" { "B" } else { "S" });
    let mut config = Config::default();
    (config.train.batch, config.train.seed, config.optimizer.lr) = (args.batch, common.seed.unwrap_or_default(), 1e-5);
    let own_model = match job {
        "mae" => bench::mae(size),
        "recipe" => bench::recipe(size, &mut config),
        _ => bench::decoder(size),
    };
    args.set.iter().try_for_each(|assignment| config.set(assignment))?;
    config.validate()?;
    let (mut model, size) = match (config.model == ModelConfig::default(), &args.size) {
        (true, _) => (own_model?, size),
        (false, None) => (config.model.open(&common.hub(console))?, "custom"),
        (false, Some(_)) => return Err(Error::input("--size and --set model.* both choose the model. Give only one")),
    };
    if let Some(side) = args.image_size {
        model.0.architecture.set_size(Resolution::square(side)).map_err(|error| error.within("--image-size"))?;
    }
    let runtime = common.runtime_options(console)?.open()?;
    let timing = bench::time(
        &runtime,
        &model,
        &config,
        args.steps.unwrap_or(if runtime.device().is_cpu() { 5 } else { 20 }),
        args.profile,
    )?;

    let (device, batch, mut value) = (runtime.device_name(), config.train.batch, with_runtime(&timing, &runtime));
    (value["job"], value["size"], value["batch"], value["device"]) =
        (json!(job), json!(size), json!(batch), json!(device));
    let memory = timing.peak_gib.map_or(String::new(), |gib| format!(", {gib:.1} GiB"));
    let figures = format!(
        "{:.2} images/s, {:.1} ms a step, {:.2} TFLOP/s{memory}",
        timing.images_per_s, timing.ms_per_step, timing.tflops
    );
    let kernels = table(
        timing.profile.iter().map(|(name, calls, ms)| [format!("{ms:7.2} ms"), format!("{calls:4} x"), name.clone()]),
    );
    console.result(
        value,
        format_args!("{job} {size}, batch {batch}, {} on {device}: {figures}\n{kernels}", runtime.precision()),
    );
    Ok(0)
}
