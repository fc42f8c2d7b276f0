//! A folder of shards, while it is written.

use std::io::Write;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::{Path, PathBuf};

use sconce_fit::Lock;
use sconce_formats::staged::StagedFile;
use sconce_formats::text::read_text;
use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Contents;
use crate::data::Skipped;

pub(super) const ENCODING: &str = "encoding.json";
pub(super) const INDEX: &str = "index.jsonl";

/// All that decides a folder's shards. The ranks and the batch do not, so a job can be resumed with others.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Encoding {
    /// The images in the data, counting any that are unreadable.
    pub images: usize,
    /// How many of those each shard covers.
    pub shard_size: NonZeroUsize,
    /// Of one latent.
    pub shape: [usize; 3],
    pub flip: bool,
    /// The name of each label.
    pub classes: Option<Vec<String>>,
    /// A fingerprint of the images.
    pub data: String,
    /// A fingerprint of the weights and settings.
    pub model: String,
}

impl Encoding {
    pub fn shards(&self) -> usize {
        self.images.div_ceil(self.shard_size.get())
    }

    pub fn images_of(&self, shard: usize) -> Range<usize> {
        shard * self.shard_size.get()..self.images.min((shard + 1) * self.shard_size.get())
    }

    pub fn shard_name(&self, shard: usize) -> String {
        let digits = self.shards().to_string().len().max(5);
        format!("latents-{shard:0digits$}.safetensors")
    }

    fn difference(&self, other: &Self) -> Option<&'static str> {
        let differences = [
            (self.model != other.model, "another model, size, mask or statistics"),
            (self.flip != other.flip, "another `--flip`"),
            (self.shard_size != other.shard_size, "another `--shard-size`"),
            (self != other, "other images"),
        ];
        differences.into_iter().find(|(differs, _)| *differs).map(|(_, what)| what)
    }
}

/// The folder, locked. Only rank 0 has one.
pub(crate) struct LatentFolder {
    path: PathBuf,
    encoding: Encoding,
    _lock: Lock,
}

impl LatentFolder {
    /// Starts `path`, which must be empty, or with `resume` goes on with the same `encoding` there.
    pub fn open(path: &Path, encoding: &Encoding, resume: bool) -> Result<Self> {
        let (record, shown) = (path.join(ENCODING), path.display());
        let is_visible = |entry: std::fs::DirEntry| !entry.file_name().as_encoded_bytes().starts_with(b".");
        if !record.exists() && path.read_dir().is_ok_and(|entries| entries.flatten().any(is_visible)) {
            return Err(Error::input(format!("{shown} is not empty: choose another folder")));
        }
        let lock = Lock::take(path)?;
        if !record.exists() {
            StagedFile::replace(&record, |file| writeln!(file, "{:#}", json!(encoding)))?;
        } else if !resume {
            let advice = "go on with `--resume`, or choose another folder";
            return Err(Error::input(format!("{shown} already holds latents: {advice}")));
        } else {
            let begun: Encoding =
                serde_json::from_str(&read_text(&record)?).map_err(|cause| Error::reading(&record, cause))?;
            if let Some(what) = begun.difference(encoding) {
                return Err(Error::input(format!(
                    "the latents in {shown} were begun with {what}: choose another folder"
                )));
            }
            StagedFile::remove_abandoned(path);
        }
        Ok(Self { path: path.into(), encoding: encoding.clone(), _lock: lock })
    }

    fn contents(&self, shard: usize) -> Result<Contents> {
        let path = self.path.join(self.encoding.shard_name(shard));
        Contents::of(&WeightFile::open(&path)?)?.ok_or_else(|| Error::reading(&path, "another program wrote it"))
    }

    /// The shards that are absent, or cut short.
    pub fn missing(&self) -> Vec<usize> {
        (0..self.encoding.shards()).filter(|shard| self.contents(*shard).is_err()).collect()
    }

    /// Writes the index, and returns the images that no shard has.
    pub fn finish(self) -> Result<Vec<Skipped>> {
        let mut index = StagedFile::create(&self.path.join(INDEX))?;
        let mut skipped = Vec::new();
        for shard in 0..self.encoding.shards() {
            let contents = self.contents(shard).map_err(|error| error.advise("All ranks must write to one folder"))?;
            let name = self.encoding.shard_name(shard);
            for (place, row) in contents.rows.iter().enumerate() {
                let mut line = json!(row);
                if let (Some(label), Some(classes)) = (row.label, &self.encoding.classes) {
                    line["class"] = json!(classes.get(label));
                }
                line["shard"] = json!(name);
                line["row"] = json!(place);
                index.write(|file| writeln!(file, "{line}"))?;
            }
            skipped.extend(contents.skipped);
        }
        index.publish().map(|()| skipped)
    }
}
