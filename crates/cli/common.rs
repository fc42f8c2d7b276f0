//! The flags of every command.

use std::time::Duration;

use sconce::models::source::Hub;
use sconce::models::vision::Blueprint;
use sconce::runtime::placement::{DeviceMap, DeviceRequest};
use sconce::runtime::{AttentionMode, Fault, Precision, Route, RuntimeOptions};
use sconce::train::Ranks;
use sconce::{Result, Runtime};

use crate::console::Console;

/// A `--dtype`, where `None` is `auto`.
#[derive(Clone, Copy)]
pub struct Dtype(pub Option<Precision>);

fn parse_dtype(text: &str) -> Result<Dtype> {
    Ok(Dtype((text != "auto").then(|| text.parse()).transpose()?))
}

fn parse_seconds(text: &str) -> std::result::Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.filter(|seconds| !seconds.is_zero()).ok_or_else(|| "expected a number of seconds above 0".into())
}

#[derive(clap::Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Common {
    /// Where to compute: auto, cpu or cuda:N
    #[arg(long, global = true, default_value = "auto")]
    pub device: DeviceRequest,
    /// Load what was saved on one device onto another, such as cuda:1=cuda:0
    #[arg(long, global = true, value_name = "FROM=TO")]
    device_map: Vec<String>,
    /// The type to compute in: auto, f32, bf16 or f16. Auto is bf16 on a GPU that has it, and f32 elsewhere
    #[arg(long, global = true, value_parser = parse_dtype)]
    pub dtype: Option<Dtype>,
    /// Keep the modules that match in f32, such as 'decoder.*'
    #[arg(long, global = true, value_name = "GLOB")]
    pub pin_f32: Vec<String>,
    /// Make every fallback, restart and unreadable image an error
    #[arg(long, global = true)]
    pub strict: bool,
    /// Decides everything that is random [default: 0]
    #[arg(long, global = true, value_name = "N")]
    pub seed: Option<u64>,
    /// Wait for every launch, so that a device fault names its module and kernel
    #[arg(long, global = true)]
    sync: bool,
    /// How to compute attention: fused or eager
    #[arg(long, global = true, default_value = "fused", value_name = "HOW")]
    attention: AttentionMode,
    /// Try this route first: cublaslt, cublaslt-second, cublas or tensor-cores on a GPU, and amx, avx512-bf16,
    /// simd or portable on the CPU
    #[arg(long, global = true, value_name = "ROUTE")]
    gemm_route: Option<Route>,
    /// Break matrix products: dtype=f32|f16|bf16|all,kind=error|wrong|nan|crash|hang|oob|flip, then optionally site=GLOB,
    /// route=NAME|library, min-k=N and after=N
    #[arg(long, global = true, value_name = "SPEC")]
    inject_fault: Vec<Fault>,
    /// How long a probe may take before it counts as hung [default: 60]
    #[arg(long, global = true, value_name = "SECONDS", value_parser = parse_seconds)]
    probe_timeout: Option<Duration>,
    /// How often a job that crashes or hangs is started again without having made progress. 0 turns that off
    #[arg(long, global = true, default_value_t = 5, value_name = "N")]
    pub restarts: u32,
    /// How long a job may compute without progress before it counts as hung
    #[arg(long, global = true, default_value = "600", value_name = "SECONDS", value_parser = parse_seconds)]
    pub hang_timeout: Duration,
    /// How long one of several ranks may keep the others waiting [default: 600]
    #[arg(long, global = true, value_name = "SECONDS", value_parser = parse_seconds)]
    pub rank_timeout: Option<Duration>,
    /// Use only models that are already in the Hub's cache
    #[arg(long, global = true)]
    offline: bool,
    /// Print one JSON object on stdout, and nothing else there
    #[arg(long, global = true)]
    pub json: bool,
}

impl Common {
    pub fn device_map(&self) -> Result<DeviceMap> {
        DeviceMap::parse(&self.device_map)
    }

    pub fn runtime_options(&self, console: &Console) -> Result<RuntimeOptions> {
        let console = console.clone();
        let options = Runtime::options()
            .device(self.device)
            .device_map(self.device_map()?)
            .strict(self.strict)
            .sync(self.sync)
            .attention(self.attention)
            .probe_in_child(true)
            .on_notice(move |notice| console.notice(notice));
        let options = self.dtype.and_then(|dtype| dtype.0).into_iter().fold(options, RuntimeOptions::precision);
        let options = self.gemm_route.into_iter().fold(options, RuntimeOptions::first_route);
        let options = self.probe_timeout.into_iter().fold(options, RuntimeOptions::probe_timeout);
        let options = self.inject_fault.iter().cloned().fold(options, RuntimeOptions::inject_fault);
        Ok(self.pin_f32.iter().fold(options, RuntimeOptions::pin_f32))
    }

    pub fn hub(&self, console: &Console) -> Hub {
        Hub::from_env().offline(self.offline).on_progress(console.download_bars())
    }

    /// The runtime for an image model, on the device that the flags and its files agree on.
    pub fn runtime_for(&self, blueprint: &Blueprint, console: &Console, ranks: &Ranks) -> Result<Runtime> {
        ranks.open_runtime(
            blueprint.saved_on().into_iter().fold(self.runtime_options(console)?, RuntimeOptions::saved_on),
        )
    }
}
