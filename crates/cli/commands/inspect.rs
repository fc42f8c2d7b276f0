use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sconce::runtime::placement::{Topology, place};
use sconce::runtime::weights::{LeftOut, WeightFile, shard_names};
use sconce::train::checkpoint::open_weights;
use sconce::{Error, Result};
use sconce_formats::gguf::{self, Gguf};
use sconce_formats::source::find_gguf;
use sconce_formats::text::expand_home;
use serde_json::{Map, Value, json};

use crate::common::Common;
use crate::console::{Console, table};

/// How many of the things left out, or of the items of a list, are named.
const MAX_NAMED: usize = 20;
const MAX_SHOWN_CHARACTERS: usize = 80;
const WEIGHT_EXTENSIONS: [&str; 6] = ["safetensors", "bin", "pt", "pth", "ckpt", "gguf"];

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sconce inspect model.pt --device-map cuda:1=cpu")]
pub struct Args {
    /// A safetensors, PyTorch or GGUF file, a model folder, or one of Sconce's checkpoints
    checkpoint: PathBuf,
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    if common.dtype.is_some_and(|dtype| dtype.0.is_some()) {
        console.notice("--dtype has no effect here: the types listed are the stored ones");
    }
    let path = expand_home(&args.checkpoint);
    // Nothing is downloaded to be inspected.
    if let Some(name) = path.to_str().filter(|_| path.exists())
        && let Some(path) = find_gguf(name, &common.hub(console))?
    {
        return inspect_gguf(&Gguf::open(path)?, common, console);
    }
    let (file, map, topology) = (open_weights(&args.checkpoint)?, common.device_map()?, Topology::detect());
    let mut devices = BTreeMap::new();
    for saved in file.tensors().iter().map(|tensor| tensor.saved_on.as_deref()) {
        if let std::collections::btree_map::Entry::Vacant(entry) = devices.entry(saved) {
            let placement = place(saved, common.device, &map, &topology)?;
            placement.note.iter().for_each(|note| console.notice(note));
            entry.insert(placement.device);
        }
    }
    let placed = || file.tensors().iter().map(|tensor| (tensor, devices[&tensor.saved_on.as_deref()]));
    let tensors: Vec<_> = placed()
        .map(|(tensor, device)| json!({ "name": tensor.name, "dtype": tensor.dtype, "shape": tensor.shape, "saved_on": tensor.saved_on, "loads_on": device }))
        .collect();
    let rows = placed().map(|(tensor, device)| {
        let saved = tensor.saved_on.as_deref().unwrap_or("-").escape_debug().to_string();
        [
            tensor.name.escape_debug().to_string(),
            tensor.dtype.to_string(),
            format!("{:?}", tensor.shape),
            saved,
            device.to_string(),
        ]
    });
    let header = ["name", "dtype", "shape", "saved on", "loads on"].map(String::from);
    let text = format!("{}\n{}, {} tensors", table([header].into_iter().chain(rows)), file.format(), tensors.len());
    let left_out = left_out(&args.checkpoint, &file)?;
    name_left_out(&left_out, console);
    console.result(json!({ "format": file.format(), "tensors": tensors, "left_out": left_out }), text);
    Ok(0)
}

fn inspect_gguf(file: &Gguf, common: &Common, console: &Console) -> Result<u8> {
    let device = place(None, common.device, &common.device_map()?, &Topology::detect())?.device;
    let metadata: Map<String, Value> = file.metadata().map(|(key, value)| (key.into(), summary(value, true))).collect();
    let keys = metadata.iter().map(|(key, value)| [key.escape_debug().to_string(), shortened(value)]);

    let mut tensors = Vec::new();
    let mut rows = vec![["name", "dtype", "shape"].map(String::from)];
    let mut totals: BTreeMap<String, (usize, usize)> = BTreeMap::new();
    for tensor in file.tensors() {
        let dtype = tensor.ggml_type.to_string();
        tensors.push(
            json!({ "name": tensor.name, "dtype": dtype, "shape": tensor.shape, "saved_on": null, "loads_on": device }),
        );
        rows.push([tensor.name.escape_debug().to_string(), dtype.clone(), format!("{:?}", tensor.shape)]);
        let (count, bytes) = totals.entry(dtype).or_default();
        *count += 1;
        *bytes += tensor.bytes.len();
    }
    let total = |(dtype, (count, bytes)): (&String, &(usize, usize))| {
        format!(", {count} in {dtype} ({:.1} MiB)", *bytes as f64 / f64::from(1 << 20))
    };
    let totals: String = totals.iter().map(total).collect();
    let text = format!("{}\n{}\ngguf, {} tensors{totals}", table(keys), table(rows), tensors.len());
    console.result(json!({ "format": "gguf", "metadata": metadata, "tensors": tensors, "left_out": [] }), text);
    Ok(0)
}

/// A list as long as a vocabulary, or inside another, is given by its length.
fn summary(value: gguf::Value, is_outermost: bool) -> Value {
    match value {
        gguf::Value::Integer(number) => json!(number),
        gguf::Value::Float(number) => json!(number),
        gguf::Value::Bool(flag) => json!(flag),
        gguf::Value::String(text) => json!(text),
        gguf::Value::Array(items) if is_outermost && items.count() <= MAX_NAMED => {
            items.map(|item| summary(item, false)).collect()
        }
        gguf::Value::Array(items) => json!({ "length": items.count() }),
        _ => Value::Null,
    }
}

/// The start of a value, on one line.
fn shortened(value: &Value) -> String {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let mut shown = String::new();
    for (index, character) in text.chars().enumerate() {
        match character {
            _ if index == MAX_SHOWN_CHARACTERS => return shown + "...",
            '"' | '\'' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}

/// What `file` leaves out and, if the user named a folder, the weight files beside it.
pub(super) fn left_out(named: &Path, file: &WeightFile) -> Result<Vec<LeftOut>> {
    let mut left_out = file.left_out().to_vec();
    let Some(folder) = file.path().parent().filter(|_| expand_home(named).is_dir()) else { return Ok(left_out) };
    let is_index = file.path().extension().is_some_and(|extension| extension == "json");
    let shards = if is_index { shard_names(file.path())? } else { Vec::new() };
    let mut others = Vec::new();
    for entry in folder.read_dir().map_err(|cause| Error::reading(folder, cause))? {
        let path = entry.map_err(|cause| Error::reading(folder, cause))?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let is_weights = path.extension().is_some_and(|found| WEIGHT_EXTENSIONS.iter().any(|known| found == *known));
        // transformers' Trainer keeps its settings under that name.
        if is_weights && name != "training_args.bin" && path != file.path() && shards.binary_search(&name).is_err() {
            others.push(name);
        }
    }
    others.sort();
    left_out.extend(others.into_iter().map(|name| LeftOut::new(name, "another file in the folder")));
    Ok(left_out)
}

pub(super) fn name_left_out(left_out: &[LeftOut], console: &Console) {
    for part in left_out.iter().take(MAX_NAMED) {
        console.notice(&format!("left out {part}"));
    }
    if left_out.len() > MAX_NAMED {
        console.notice(&format!("left out {} more, which --json lists", left_out.len() - MAX_NAMED));
    }
}
