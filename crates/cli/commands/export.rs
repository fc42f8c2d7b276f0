use std::path::PathBuf;

use sconce::runtime::Precision;
use sconce::runtime::placement::{DeviceId, DeviceRequest};
use sconce::{Error, Result, Runtime};
use sconce_formats::text::expand_home;
use serde_json::json;

use super::image_model::{Model, with_origin, with_origin_line};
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
    if common.dtype.and_then(|dtype| dtype.0).is_some_and(|precision| precision != Precision::F32) {
        return Err(Error::input("`export` writes its weights in f32: leave `--dtype` out"));
    }
    let blueprint = args.model.open(common, console)?;
    let out = expand_home(&args.out);
    let notices = console.clone();
    let options = Runtime::options().on_notice(move |notice| notices.notice(notice));
    let model = args.model.load_on(&blueprint, &options.device(DeviceRequest::Exactly(DeviceId::Cpu)).open()?)?;
    model.export(&out)?;
    let value = with_origin(json!({ "model": out.to_string_lossy() }), &model);
    console.result(value, with_origin_line(format!("wrote {}", out.display()), &model));
    Ok(0)
}
