use std::path::PathBuf;

use sconce::Result;
use sconce::generate::Bench;
use sconce::models::qwen3::{Checkpoint, Quantisation, Qwen3, Qwen3Config};
use sconce::runtime::ops::Format;
use sconce_formats::text::expand_home;
use serde_json::json;

use crate::common::Common;
use crate::console::{Console, table, with_runtime};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sconce bench qwen3 --size 4B --quant nf4")]
pub struct Args {
    /// 0.6B, 1.7B, 4B, 8B, 14B, 32B, 30B-A3B or 235B-A22B [default: 4B on a GPU, 0.6B on the CPU]
    #[arg(long)]
    size: Option<String>,
    /// Time this file's weights instead of random bf16 ones
    #[arg(long, value_name = "FILE", conflicts_with = "size")]
    gguf: Option<PathBuf>,
    /// Random weights in this format in the blocks' linear layers, such as fp8, int4-g128 for AWQ and GPTQ, or Q5_K
    #[arg(long, value_name = "FORMAT", conflicts_with_all = ["gguf", "quant"])]
    weights: Option<Format>,
    /// Quantise the weights first: nf4 or int8
    #[arg(long, value_name = "TO")]
    quant: Option<Quantisation>,
    /// Sequences at once
    #[arg(long, default_value_t = 1, value_name = "N")]
    batch: usize,
    /// Tokens in each prompt
    #[arg(long, default_value_t = 128, value_name = "N")]
    prompt_tokens: usize,
    /// Tokens to decode [default: 128 on a GPU, 64 on the CPU]
    #[arg(long, value_name = "N")]
    new_tokens: Option<usize>,
    /// On a GPU, also show where a decoding step's time goes
    #[arg(long)]
    profile: bool,
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    let runtime = common.runtime_options(console)?.open()?;
    let (usual_size, usual_tokens) = if runtime.device().is_cpu() { ("0.6B", 64) } else { ("4B", 128) };
    let (name, checkpoint) = match (&args.gguf, args.size.as_deref().unwrap_or(usual_size)) {
        (Some(path), _) => (path.display().to_string(), Checkpoint::from_gguf(expand_home(path))?),
        (None, size) => {
            let (format, seed) = (args.weights.unwrap_or(Format::Bf16), common.seed.unwrap_or_default());
            (size.into(), Checkpoint::random_in(format, Qwen3Config::preset(size)?, seed))
        }
    };
    let mut bench = Bench::default();
    (bench.batch, bench.prompt_tokens) = (args.batch, args.prompt_tokens);
    bench.new_tokens = args.new_tokens.unwrap_or(usual_tokens);
    let model = Qwen3::load(&runtime, &checkpoint, args.quant)?;
    let speed = bench.run(&model)?;
    let kernels = if args.profile { bench.profile(&model)? } else { Vec::new() };
    let profile: Vec<_> =
        kernels.into_iter().map(|(name, calls, time)| (name, calls, 1e3 * time.as_secs_f64())).collect();

    let quant = args.quant.map(|quant| quant.to_string()).or(args.weights.map(|format| format.to_string()));
    let device = runtime.device_name();
    let peak_gib = runtime.peak_bytes().map(|bytes| bytes as f64 / f64::from(1 << 30));
    let mut value = with_runtime(speed, &runtime);
    (value["job"], value["size"], value["device"]) = (json!("qwen3"), json!(name), json!(device));
    (value["batch"], value["prompt_tokens"]) = (json!(bench.batch), json!(bench.prompt_tokens));
    (value["quant"], value["peak_gib"]) = (json!(quant), json!(peak_gib));
    if args.profile {
        value["profile"] = json!(profile);
    }
    let weights =
        format!("{:.2} GiB of {}weights", speed.weights_gib, quant.map_or(String::new(), |quant| quant + " "));
    let prefill = format!("first token in {:.1} ms ({:.0} tokens/s)", speed.first_token_ms, speed.prefill_tokens_per_s);
    let decode = format!("{:.1} tokens/s ({:.0} GB/s)", speed.decode_tokens_per_s, speed.decode_gb_per_s);
    let setting = format!("qwen3 {name}, {weights}, batch {}, {} on {device}", bench.batch, runtime.precision());
    let kernels =
        table(profile.into_iter().map(|(name, calls, ms)| [format!("{ms:7.2} ms"), format!("{calls:4} x"), name]));
    console.result(value, format_args!("{setting}: {prefill}, then {decode}\n{kernels}"));
    Ok(0)
}
