//! Reads safetensors files, and writes them one tensor at a time.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use candle_core::Tensor;
use safetensors::tensor::Metadata;
use serde_json::json;

use super::output::{self, Output};
use super::view::{Buffer, Region, View};
use super::{Contents, Format, StoredType, TensorInfo, WeightFile, truncated};
use crate::staged::{Existing, refused};
use crate::{Error, Result};

/// Room for a quarter of a million tensors. Parsing JSON takes many times its length in memory.
pub(super) const MAX_JSON_BYTES: usize = 32 << 20;
const METADATA_KEY: &str = "__metadata__";
/// Where checkpoints keep their training arguments, which decide how a MAE is evaluated.
const ARGUMENT_KEYS: [&str; 2] = ["args", "hyper_parameters"];

pub(super) fn read(buffer: &Arc<Buffer>) -> Result<Contents> {
    let file = Region::whole(buffer);
    let declared = u64::from_le_bytes(*file.first_chunk().ok_or_else(|| truncated("it has no header"))?);
    let Some(length) = usize::try_from(declared).ok().filter(|&length| length <= MAX_JSON_BYTES) else {
        return Err(truncated(format!("its header claims {declared} bytes, and the limit is {MAX_JSON_BYTES}")));
    };
    let header: Metadata = serde_json::from_slice(&file.part(8, length)?)
        .map_err(|cause| truncated(format!("its safetensors header is invalid: {cause}")))?;
    let data = file.part(8 + length, file.len() - 8 - length)?;
    if header.data_len() != data.len() {
        return Err(truncated(format!("its tensors take {} bytes, and it has {}", header.data_len(), data.len())));
    }
    let metadata: BTreeMap<_, _> = header.metadata().clone().into_iter().flatten().collect();
    let saved_on = metadata.get("saved_on").map(|tag| super::device_tag(tag));
    let mut entries: Vec<_> = header.tensors().into_iter().collect();
    entries.sort_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
    let mut tensors = Vec::with_capacity(entries.len());
    for (name, entry) in entries {
        let unsupported = || Error::input(format!("{name:?}: the type {} is not supported", entry.dtype));
        let dtype = StoredType::from_safetensors(entry.dtype).ok_or_else(unsupported)?;
        let view = View::row_major(&data, entry.data_offsets.0, dtype.size(), &entry.shape);
        let view = view.map_err(|error| error.within(name.escape_debug()))?;
        tensors.push((TensorInfo { name, dtype, shape: entry.shape.clone(), saved_on: saved_on.clone() }, view));
    }
    Ok(Contents { format: Format::Safetensors, tensors, metadata, pickle: None, left_out: Vec::new() })
}

/// Writes tensors from any device to a safetensors file, holding one of them in host memory at a time.
///
/// The file appears whole and synced to disk, or not at all. An earlier file at `path` is replaced only then.
pub fn write_safetensors(
    path: impl AsRef<Path>,
    tensors: &[(String, Tensor)],
    metadata: &[(&str, &str)],
) -> Result<()> {
    let path = path.as_ref();
    let infos = output::describe(path, tensors)?;
    let metadata = metadata.iter().copied().collect();
    write(path, Existing::Replace, &infos, metadata, |i, out| output::with_bytes(&tensors[i].1, |bytes| out.put(bytes)))
}

impl WeightFile {
    /// Writes every tensor to one new safetensors file, with the same names, types and values.
    ///
    /// The file appears whole or not at all, and an existing one is never overwritten. A checkpoint's `args` and
    /// `hyper_parameters` go into its metadata as JSON, if they are within the limits of [`Self::metadata_value`].
    pub fn convert(&self, out: impl AsRef<Path>) -> Result<()> {
        let out = out.as_ref();
        let mut metadata = self.metadata().clone();
        // transformers refuses a file that does not name its framework.
        metadata.entry("format".into()).or_insert("pt".into());
        for key in ARGUMENT_KEYS {
            if let Ok(Some(arguments)) = self.metadata_value(key) {
                metadata.entry(key.into()).or_insert(arguments.to_string());
            }
        }
        let metadata = metadata.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect();
        write(out, Existing::Refuse, self.tensors(), metadata, |i, out| self.0.views[i].consume(|bytes| out.put(bytes)))
    }
}

fn write(
    path: &Path,
    existing: Existing,
    infos: &[TensorInfo],
    metadata: BTreeMap<&str, &str>,
    put_tensor: impl Fn(usize, &mut Output) -> Result<()>,
) -> Result<()> {
    // The format has no padding, so only putting the widest types first keeps every tensor aligned.
    let mut order: Vec<usize> = (0..infos.len()).collect();
    order.sort_by_key(|&i| Reverse(infos[i].dtype.size()));
    let mut header = serde_json::Map::new();
    if !metadata.is_empty() {
        header.insert(METADATA_KEY.into(), json!(metadata));
    }
    let mut start = 0;
    for TensorInfo { name, dtype, shape, .. } in order.iter().map(|&i| &infos[i]) {
        let Some(stored) = dtype.safetensors().filter(|_| name != METADATA_KEY) else {
            return Err(refused(path, format!("safetensors cannot hold the {dtype} tensor {name:?}")));
        };
        let end = start + shape.iter().product::<usize>() * dtype.size();
        header.insert(name.clone(), json!({ "dtype": stored, "shape": shape, "data_offsets": [start, end] }));
        start = end;
    }
    let mut header = serde_json::Value::Object(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() > MAX_JSON_BYTES {
        return Err(refused(path, format!("its header would pass the limit of {MAX_JSON_BYTES} bytes")));
    }
    let mut out = Output::create(path, existing)?;
    out.put(&(header.len() as u64).to_le_bytes())?;
    out.put(&header)?;
    order.into_iter().try_for_each(|i| put_tensor(i, &mut out))?;
    out.commit()
}
