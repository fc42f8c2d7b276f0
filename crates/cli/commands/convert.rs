use std::collections::BTreeSet;
use std::path::PathBuf;

use sconce::runtime::Precision;
use sconce::runtime::weights::{LeftOut, StoredType, WeightFile};
use sconce::train::checkpoint::open_weights;
use sconce::{Error, Result};
use sconce_formats::text::expand_home;
use serde_json::json;

use super::inspect::{left_out, name_left_out};
use crate::common::Dtype;
use crate::console::Console;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sconce convert model.pt model.safetensors")]
pub struct Args {
    /// A safetensors or PyTorch file, a model folder, or one of Sconce's checkpoints
    checkpoint: PathBuf,
    /// A file that does not exist yet. Names and types are kept, and nested keys are joined with dots
    #[arg(value_name = "OUT.safetensors")]
    out: PathBuf,
    #[arg(from_global)]
    dtype: Option<Dtype>,
    #[arg(from_global)]
    device_map: Vec<String>,
    #[arg(from_global)]
    strict: bool,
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
    if let Some(Dtype(Some(precision))) = args.dtype {
        require_precision(&file, precision)?;
    }
    let mut left_out = left_out(&args.checkpoint, &file)?;
    if args.strict && !left_out.is_empty() {
        name_left_out(&left_out, console);
        return Err(Error::input(format!("part of {} would be left out", args.checkpoint.display()))
            .advise("Leave off --strict to convert the rest"));
    }
    let plain_keys = plain_keys(&file)?;
    file.convert(&out)?;
    let written = WeightFile::open(&out)?;
    let dropped = plain_keys.into_iter().filter(|key| !written.metadata().contains_key(key));
    left_out.extend(dropped.map(|key| LeftOut::new(key, "not a tensor")));
    name_left_out(&left_out, console);
    if !args.device_map.is_empty() {
        console.notice("--device-map has no effect here: give it to the command that loads the converted file");
    }
    let count = file.tensors().len();
    console.result(
        json!({ "file": out.to_string_lossy(), "tensors": count, "left_out": left_out }),
        format_args!("wrote {count} tensors to {}", out.display()),
    );
    Ok(0)
}

/// Types are kept, so a `--dtype` is met only by a file that has it already.
fn require_precision(file: &WeightFile, precision: Precision) -> Result<()> {
    use StoredType::{BF16, F8E4M3, F8E5M2, F16, F32, F64};
    for tensor in file.tensors() {
        let is_float = matches!(tensor.dtype, F64 | F32 | F16 | BF16 | F8E4M3 | F8E5M2);
        if is_float && tensor.dtype.to_string() != precision.to_string() {
            let cause = format!("convert keeps each tensor's type, and {:?} is {}", tensor.name, tensor.dtype);
            return Err(Error::input(cause).advise(format_args!(
                "Leave off --dtype {precision}, and give it to the command that loads the converted file"
            )));
        }
    }
    Ok(())
}

/// A checkpoint's keys that hold no tensors, such as `epoch`.
fn plain_keys(file: &WeightFile) -> Result<Vec<String>> {
    let tensors = file.tensors().iter().map(|tensor| tensor.name.as_str());
    let named: BTreeSet<&str> = tensors.chain(file.left_out().iter().map(|part| part.name.as_str())).collect();
    let mut plain = Vec::new();
    for key in file.top_level_keys()? {
        let prefix = format!("{key}.");
        let has_children = named.range(prefix.as_str()..).next().is_some_and(|name| name.starts_with(&prefix));
        if !named.contains(key.as_str()) && !has_children {
            plain.push(key);
        }
    }
    Ok(plain)
}
