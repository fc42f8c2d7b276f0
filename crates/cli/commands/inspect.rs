use std::collections::BTreeMap;
use std::path::PathBuf;

use sconce::Result;
use sconce::runtime::placement::{Topology, place};
use sconce::train::checkpoint::open_weights;
use serde_json::json;

use crate::common::Common;
use crate::console::{Console, table};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sconce inspect model.pt --device-map cuda:1=cpu")]
pub struct Args {
    /// A safetensors or PyTorch file, a model folder, or one of Sconce's checkpoints
    checkpoint: PathBuf,
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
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
    console.result(json!({ "format": file.format(), "tensors": tensors }), text);
    Ok(0)
}
