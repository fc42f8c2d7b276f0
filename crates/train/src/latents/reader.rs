//! Reads latents a few rows at a time, from shards or from a NumPy array.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use sconce_formats::npy::{Element, Header};
use sconce_formats::text::read_text;
use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, Result};

use super::folder::{ENCODING, Encoding, INDEX};
use super::shard::{Contents, FLIPPED, LATENTS};

enum Storage {
    Shard(DType),
    /// With the place of the first value.
    Array(Element, u64),
}

struct Part {
    path: PathBuf,
    storage: Storage,
    /// Its rows among all.
    rows: Range<usize>,
}

/// Latents of `[count, channels, height, width]` in files. It holds their names and no values.
#[derive(Default)]
pub struct Latents {
    parts: Vec<Part>,
    shape: [usize; 3],
    names: Vec<String>,
    standardised: Option<bool>,
    has_flipped: bool,
}

impl std::fmt::Debug for Latents {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Latents").field("len", &self.names.len()).field("shape", &self.shape).finish()
    }
}

impl Latents {
    /// Opens a folder of safetensors shards that hold `latents`, one such shard, or a `.npy` file of floats.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut latents = Self::default();
        if path.is_dir() {
            shards_in(path)?.iter().try_for_each(|shard| latents.add_shard(shard))?;
        } else if path.extension().is_some_and(|end| end.eq_ignore_ascii_case("npy")) {
            latents.add_array(path).map_err(|error| Error::reading(path, error))?;
        } else {
            latents.add_shard(path)?;
        }
        if latents.names.is_empty() {
            return Err(Error::reading(path, "it holds no latents"));
        }
        Ok(latents)
    }

    /// The name of each row: its image's, or else its file's and its number.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The channels, the height and the width of one latent.
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    /// Whether latent statistics were applied, if the files say.
    pub(crate) fn standardised(&self) -> Option<bool> {
        self.standardised
    }

    /// Whether the files also hold the latents of mirrored images, which are not read.
    pub(crate) fn has_flipped(&self) -> bool {
        self.has_flipped
    }

    fn add(&mut self, path: &Path, storage: Storage, shape: &[usize], names: Option<Vec<String>>) -> Result<()> {
        let (count, shape) = match *shape {
            [count, channels @ (1..), height @ (1..), width @ (1..)] => (count, [channels, height, width]),
            _ => return Err(Error::input(format!("its latents have shape {shape:?}, and not [N, C, h, w]"))),
        };
        if !self.parts.is_empty() && shape != self.shape {
            return Err(Error::input(format!("its latents are {shape:?}, and those before it {:?}", self.shape)));
        }
        let (start, stem) = (self.names.len(), path.file_stem().unwrap_or_default().to_string_lossy());
        match names.filter(|names| names.len() == count) {
            Some(names) => self.names.extend(names),
            None => self.names.extend((0..count).map(|row| format!("{stem}-{row:06}.png"))),
        }
        self.parts.push(Part { path: path.into(), storage, rows: start..start + count });
        self.shape = shape;
        Ok(())
    }

    fn add_shard(&mut self, path: &Path) -> Result<()> {
        let file = WeightFile::open(path)?;
        let info = file.info(LATENTS).ok_or_else(|| Error::reading(path, format!("it has no tensor `{LATENTS}`")))?;
        let dtype = info.dtype.loads_as().filter(|dtype| dtype.is_float());
        let dtype = dtype.ok_or_else(|| Error::reading(path, format!("its latents are {}, not floats", info.dtype)))?;
        let contents = Contents::of(&file)?;
        self.has_flipped |= file.info(FLIPPED).is_some();
        if let Some(Contents { standardised, .. }) = contents
            && self.standardised.replace(standardised).is_some_and(|before| before != standardised)
        {
            return Err(Error::reading(path, "only some of the shards are standardised"));
        }
        let names = contents.map(|contents| contents.rows.into_iter().map(|row| row.name).collect());
        self.add(path, Storage::Shard(dtype), &info.shape, names).map_err(|error| Error::reading(path, error))
    }

    fn add_array(&mut self, path: &Path) -> Result<()> {
        let mut file = File::open(path).map_err(Error::input)?;
        let header = Header::read(&mut file)?;
        let element = header.element().filter(|element| element.is_float());
        let element =
            element.ok_or_else(|| Error::input(format!("its values are of type {}, not floats", header.descr)))?;
        if header.fortran_order {
            return Err(Error::input("the array is in Fortran order").advise("Save numpy.ascontiguousarray(latents)"));
        }
        header.data_bytes(element, file.metadata().map_err(Error::input)?.len())?;
        let shape = if header.shape.len() == 3 { [&[1], &header.shape[..]].concat() } else { header.shape };
        self.add(path, Storage::Array(element, header.data_start), &shape, None)
    }

    /// The f32 latents of `rows` on the host, as `[rows, patches, channels]`.
    pub(crate) fn read(&self, rows: &[usize]) -> Result<Tensor> {
        let ([channels, height, width], mut values) = (self.shape, Vec::new());
        let part_of = |row: &usize| self.parts.partition_point(|part| part.rows.end <= *row);
        for rows in rows.chunk_by(|first, second| part_of(first) == part_of(second)) {
            let part = &self.parts[part_of(&rows[0])];
            let start = values.len();
            part.read(rows, channels * height * width, &mut values)?;
            if let Some(at) = values[start..].iter().position(|value| !value.is_finite()) {
                let row = rows[at / (channels * height * width)] - part.rows.start;
                return Err(Error::reading(&part.path, format!("row {row} holds {}", values[start + at])));
            }
        }
        Ok(Tensor::from_vec(values, (rows.len(), channels, height * width), &Device::Cpu)?.t()?.contiguous()?)
    }
}

impl Part {
    /// Adds `rows` of `len` numbers each to `values`. No file stays open, or mapped.
    fn read(&self, rows: &[usize], len: usize, values: &mut Vec<f32>) -> Result<()> {
        let places = rows.iter().map(|row| row - self.rows.start);
        match self.storage {
            Storage::Shard(dtype) => {
                let file = WeightFile::open(&self.path)?;
                let (all, each) = (file.bytes(LATENTS)?, len * dtype.size_in_bytes());
                if all.len() != each * self.rows.len() {
                    return Err(Error::reading(&self.path, "its latents have changed, or are of an unusual type"));
                }
                for place in places {
                    let row = Tensor::from_raw_buffer(&all[place * each..][..each], dtype, &[len], &Device::Cpu)?;
                    values.extend(row.to_dtype(DType::F32)?.to_vec1::<f32>()?);
                }
            }
            Storage::Array(element, start) => {
                let unreadable = |cause| Error::reading(&self.path, cause);
                let (file, mut bytes) = (File::open(&self.path).map_err(unreadable)?, vec![0; len * element.bytes()]);
                for place in places {
                    let offset = start + (place * bytes.len()) as u64;
                    file.read_exact_at(&mut bytes, offset).map_err(unreadable)?;
                    values.extend(element.to_f32(&bytes));
                }
            }
        }
        Ok(())
    }
}

/// In the order of their names. A folder that Sconce began must be whole.
fn shards_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let record = folder.join(ENCODING);
    if record.exists() {
        if !folder.join(INDEX).exists() {
            return Err(
                Error::reading(folder, "its encoding has not finished").advise("Go on with `sconce encode --resume`")
            );
        }
        let encoding: Encoding =
            serde_json::from_str(&read_text(&record)?).map_err(|cause| Error::reading(&record, cause))?;
        let shard = |shard| Some(folder.join(encoding.shard_name(shard))).filter(|path| path.exists()).ok_or(shard);
        let shards = (0..encoding.shards()).map(shard).collect::<Result<_, _>>();
        return shards.map_err(|shard| Error::reading(folder, format!("{} is missing", encoding.shard_name(shard))));
    }
    let entries = folder.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let names = entries.map_err(|cause| Error::reading(folder, cause))?.into_iter().map(|entry| entry.file_name());
    let is_shard = |name: &[u8]| name.ends_with(b".safetensors") && !name.starts_with(b".");
    let mut shards: Vec<PathBuf> =
        names.filter(|name| is_shard(name.as_encoded_bytes())).map(|name| folder.join(name)).collect();
    shards.sort();
    Ok(shards)
}
