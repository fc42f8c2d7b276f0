use std::path::PathBuf;

use sconce::models::source::expand_home;
use sconce::runtime::placement::{DeviceId, DeviceRequest};
use sconce::train::checkpoint::open_model;
use sconce::{Result, Runtime};
use serde_json::json;

use super::eval::Model;
use crate::common::Common;
use crate::console::Console;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sconce export runs/tuned/checkpoints/step-00000200 tuned-mae")]
pub struct Args {
    #[command(flatten)]
    model: Model,
    /// A folder that does not exist yet
    out: PathBuf,
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    let blueprint = open_model(&args.model.model, &common.hub(console))?.use_average(!args.model.no_ema);
    let out = expand_home(&args.out);
    blueprint.load(&Runtime::options().device(DeviceRequest::Exactly(DeviceId::Cpu)).open()?)?.export(&out)?;
    console.result(json!({ "model": out.to_string_lossy() }), format_args!("wrote {}", out.display()));
    Ok(0)
}
