use std::path::PathBuf;

use sconce::models::source::expand_home;
use sconce::train::checkpoint::open_weights;
use sconce::{Error, Result};
use serde_json::json;

use crate::console::Console;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sconce convert model.pt model.safetensors")]
pub struct Args {
    /// A safetensors or PyTorch file, a model folder, or one of Sconce's checkpoints
    checkpoint: PathBuf,
    /// A file that does not exist yet. Names and types are kept, and nested keys are joined with dots
    #[arg(value_name = "OUT.safetensors")]
    out: PathBuf,
}

pub fn run(args: &Args, console: &Console) -> Result<u8> {
    let out = expand_home(&args.out);
    if out.extension().is_none_or(|extension| extension != "safetensors") {
        return Err(Error::input(format!(
            "{} must end in .safetensors. For a folder that transformers or RAE loads, use `sconce export`",
            out.display()
        )));
    }
    let file = open_weights(&args.checkpoint)?;
    file.convert(&out)?;
    let count = file.tensors().len();
    console.result(
        json!({ "file": out.to_string_lossy(), "tensors": count }),
        format_args!("wrote {count} tensors to {}", out.display()),
    );
    Ok(0)
}
