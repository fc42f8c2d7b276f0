use std::path::PathBuf;

use sconce::runtime::Precision;
use sconce::runtime::placement::{DeviceId, DeviceRequest};
use sconce::{Error, Result, Runtime};
use sconce_formats::text::expand_home;
use serde_json::json;

use super::image_model::{Model, Statistics, with_origin, with_origin_line};
use crate::common::Common;
use crate::console::Console;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  sconce export runs/tuned/checkpoints/step-00000200 tuned-mae
  sconce export runs/rae my-rae --latent-statistics stat.pt --format diffusers")]
pub struct Args {
    #[command(flatten)]
    model: Model,
    /// A folder that does not exist yet
    out: PathBuf,
    /// The program to write for
    #[arg(long, value_enum, default_value = "home")]
    format: Format,
    #[command(flatten)]
    statistics: Statistics,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// transformers for a ViT-MAE, and RAE's own code for an RAE
    Home,
    /// diffusers' AutoencoderRAE
    Diffusers,
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    if common.dtype.and_then(|dtype| dtype.0).is_some_and(|precision| precision != Precision::F32) {
        return Err(Error::input("`export` writes its weights in f32: leave `--dtype` out"));
    }
    let blueprint = args.statistics.apply(args.model.open(common, console)?)?;
    let out = expand_home(&args.out);
    let notices = console.clone();
    let options = Runtime::options().on_notice(move |notice| notices.notice(notice));
    let model = args.model.load_on(&blueprint, &options.device(DeviceRequest::Exactly(DeviceId::Cpu)).open()?)?;
    let mut value = with_origin(json!({ "model": out.to_string_lossy() }), &model);
    match args.format {
        Format::Diffusers => model.export_for_diffusers(&out)?,
        Format::Home => {
            model.export(&out)?;
            if let Some(caveat) = model.export_caveat() {
                console.notice(&caveat);
                value["caveat"] = json!(caveat);
            }
        }
    }
    console.result(value, with_origin_line(format!("wrote {}", out.display()), &model));
    Ok(0)
}
