//! One reader for weight files: safetensors, PyTorch's zip and legacy formats, and shards of any of them.
//!
//! Every format is reduced to the same thing when it is opened: a list of named, bounds-checked, strided views of a
//! memory map. So a file that opens can be read in full, opening copies no tensor data, and a damaged file is an
//! [`Input`](crate::ErrorKind::Input) error at once. Pickles are parsed as data and never executed.
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use sconce_formats::weights::{WeightFile, write_torch};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("checkpoint.pt");
//! write_torch(&path, &[("ema.head.weight".into(), Tensor::ones((2, 8), DType::BF16, &Device::Cpu)?)])?;
//!
//! let weights = WeightFile::open(&path)?.under("ema")?.var_builder(DType::F32, &Device::Cpu);
//! let head = candle_nn::linear_no_bias(8, 2, weights.pp("head"))?;
//! assert_eq!(head.weight().dtype(), DType::F32);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod detect;
mod dtype;
mod output;
mod safetensors;
mod sharded;
mod shards;
#[cfg(test)]
mod tests;
mod torch;
mod var_builder;
mod view;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::{Device, Tensor};
use serde::Serialize;

pub use self::detect::Format;
pub use self::dtype::StoredType;
pub use self::safetensors::write_safetensors;
#[doc(hidden)]
pub use self::shards::{FOLDER_FILES, shard_names};
pub use self::torch::write_torch;
use self::view::{Region, View};
use crate::{Error, Result};

/// What a file says about one tensor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its key. The keys of nested dicts and the positions in lists are joined with dots.
    pub name: String,
    /// The type of its elements in the file.
    pub dtype: StoredType,
    /// Its dimensions, outermost first.
    pub shape: Vec<usize>,
    /// The device it was saved from, such as `cuda:1`, if the file says.
    pub saved_on: Option<String>,
}

/// A part of a file that holds data, and is not among its tensors. Displayed as its name and what it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LeftOut {
    /// Its key, written as a tensor's would be. Empty for the outermost object.
    pub name: String,
    /// What it is, for people, such as `a non-persistent buffer`.
    pub what: String,
}

impl LeftOut {
    #[doc(hidden)]
    pub fn new(name: impl Into<String>, what: impl Into<String>) -> Self {
        Self { name: name.into(), what: what.into() }
    }
}

impl fmt::Display for LeftOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.name.is_empty() { f.write_str(&self.what) } else { write!(f, "{:?} ({})", self.name, self.what) }
    }
}

/// What each format's reader returns.
struct Contents {
    format: Format,
    tensors: Vec<(TensorInfo, View)>,
    metadata: BTreeMap<String, String>,
    /// The pickle of a PyTorch file.
    pickle: Option<Region>,
    left_out: Vec<LeftOut>,
}

/// An open weight file. Clones share its memory map, so the file must not be rewritten in place while any is alive.
#[derive(Clone)]
pub struct WeightFile(Arc<Catalog>);

struct Catalog {
    path: PathBuf,
    format: Format,
    infos: Vec<TensorInfo>,
    views: Vec<View>,
    positions: HashMap<String, usize>,
    metadata: BTreeMap<String, String>,
    pickle: Option<Region>,
    left_out: Vec<LeftOut>,
}

impl WeightFile {
    /// Opens a weight file, a shard index, or a model's folder as transformers saves it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let path = if path.is_dir() { shards::file_in_folder(path)? } else { path.to_owned() };
        let contents = detect::read(&path)?;
        Self::new(path, contents)
    }

    fn new(path: PathBuf, Contents { format, tensors, metadata, pickle, left_out }: Contents) -> Result<Self> {
        let (infos, views): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
        let mut positions = HashMap::with_capacity(infos.len());
        for (position, TensorInfo { name, .. }) in infos.iter().enumerate() {
            if positions.insert(name.clone(), position).is_some() {
                return Err(Error::reading(&path, format!("two tensors are named {name:?}")));
            }
        }
        Ok(Self(Arc::new(Catalog { path, format, infos, views, positions, metadata, pickle, left_out })))
    }

    /// The file or shard index that was opened.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The format of the file, or of its shards.
    pub fn format(&self) -> Format {
        self.0.format
    }

    /// Every tensor, in the file's order.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.0.infos
    }

    /// The tensor of this name, if there is one.
    pub fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.0.positions.get(name).map(|&position| &self.0.infos[position])
    }

    /// The accelerator that the tensors were saved on, if the file says. Most files say `cpu` wherever they were trained,
    /// so that is `None` too. `RuntimeOptions::saved_on` finds it or a stand-in.
    pub fn saved_on(&self) -> Option<&str> {
        self.tensors().iter().filter_map(|tensor| tensor.saved_on.as_deref()).find(|device| *device != "cpu")
    }

    /// What the whole file holds beside [`Self::tensors`], such as tensors inside an object that is not a module.
    pub fn left_out(&self) -> &[LeftOut] {
        &self.0.left_out
    }

    /// The `__metadata__` of a safetensors file. Empty for other formats.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.0.metadata
    }

    /// The plain data under a top-level key of a PyTorch checkpoint, such as the training arguments in `args`.
    ///
    /// Dicts and `argparse.Namespace` become objects, and lists and tuples arrays. What JSON cannot hold, such as a
    /// tensor or a path, becomes a string in angle brackets that names its type. [`Self::under`] does not change what
    /// is at the top level. The result is `None` without such a key, and an error if the value passes about 1 MiB.
    ///
    /// In a safetensors file, it is the [`Self::metadata`] of that key, if that is JSON.
    pub fn metadata_value(&self, key: &str) -> Result<Option<serde_json::Value>> {
        let Some(pickle) = &self.0.pickle else {
            return Ok(self.0.metadata.get(key).and_then(|text| serde_json::from_str(text).ok()));
        };
        torch::plain_data::read(pickle, key).map_err(|cause| Error::reading(self.path(), cause))
    }

    /// The top-level keys of a PyTorch checkpoint, whatever they hold.
    #[doc(hidden)]
    pub fn top_level_keys(&self) -> Result<Vec<String>> {
        let Some(pickle) = &self.0.pickle else { return Ok(Vec::new()) };
        torch::plain_data::keys(pickle).map_err(|cause| Error::reading(self.path(), cause))
    }

    /// The tensors whose names begin with `prefix` and a dot, without that beginning. An empty prefix selects all.
    pub fn under(&self, prefix: &str) -> Result<Self> {
        if prefix.is_empty() {
            return Ok(self.clone());
        }
        let prefix = format!("{}.", prefix.trim_end_matches('.'));
        let renamed = |(info, view): (&TensorInfo, &View)| {
            let name = info.name.strip_prefix(&prefix)?.to_owned();
            Some((TensorInfo { name, ..info.clone() }, view.clone()))
        };
        let tensors: Vec<_> = self.0.infos.iter().zip(&self.0.views).filter_map(renamed).collect();
        if tensors.is_empty() {
            return Err(Error::reading(self.path(), format!("no tensor's name begins with {prefix:?}")));
        }
        let metadata = self.0.metadata.clone();
        let pickle = self.0.pickle.clone();
        let left_out = self.0.left_out.clone();
        Self::new(self.0.path.clone(), Contents { format: self.format(), tensors, metadata, pickle, left_out })
    }

    fn find(&self, name: &str) -> Result<(&TensorInfo, &View)> {
        let missing = || Error::reading(self.path(), format!("it has no tensor named {name:?}"));
        let &position = self.0.positions.get(name).ok_or_else(missing)?;
        Ok((&self.0.infos[position], &self.0.views[position]))
    }

    /// A tensor's elements, row-major and little-endian. Borrowed from the map if they are stored that way.
    pub fn bytes(&self, name: &str) -> Result<Cow<'_, [u8]>> {
        Ok(self.find(name)?.1.bytes())
    }

    /// Loads a tensor in its stored type, or in the one that [`StoredType::loads_as`] names.
    pub fn load(&self, name: &str, device: &Device) -> Result<Tensor> {
        let (info, view) = self.find(name)?;
        let tensor = view.consume(|bytes| info.dtype.tensor(bytes, &info.shape, device));
        tensor.map_err(|error| error.within(format_args!("{name} in {}", self.path().display())))
    }
}

impl fmt::Debug for WeightFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WeightFile({}, {}, {} tensors)", self.path().display(), self.format(), self.tensors().len())
    }
}

/// The error for a file that ends before its contents do.
fn truncated(detail: impl fmt::Display) -> Error {
    Error::input(format!("it is truncated or damaged ({detail}). Download or copy it again"))
}

/// Real tags are short. Cutting the rest keeps a huge one from being copied to every tensor.
fn device_tag(text: &str) -> String {
    text.chars().take(64).collect()
}
