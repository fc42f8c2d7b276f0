//! Names for the files that a command writes, and the check that none of them is an input.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use sconce::models::vision::PixelFormat;
use sconce::train::data::Image;
use sconce::{Error, Result};

/// The files and folders that a command reads.
pub struct Inputs(HashSet<PathBuf>);

impl Inputs {
    pub fn new(paths: &[PathBuf]) -> Self {
        Self(paths.iter().filter_map(|path| path.canonicalize().ok()).collect())
    }

    /// Fails if writing `output` would destroy one of them.
    pub fn refuse_to_replace(&self, output: &Path) -> Result<()> {
        let Ok(existing) = output.canonicalize() else { return Ok(()) };
        if existing.ancestors().any(|path| self.0.contains(path)) {
            let problem = format!("{} is among the inputs and would be overwritten", output.display());
            return Err(Error::input(format!("{problem}: choose another place")));
        }
        Ok(())
    }
}

/// [`Inputs::refuse_to_replace`] for a command with one output.
pub fn refuse_to_replace(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    Inputs::new(inputs).refuse_to_replace(output)
}

/// A file in `out` for each picture of `format`, named after its image. Names that would clash, in any case, get a number.
pub fn output_paths(names: impl Iterator<Item = impl AsRef<Path>>, format: PixelFormat, out: &Path) -> Vec<PathBuf> {
    let mut taken = HashSet::from(["sheet".to_owned()]);
    let mut last_numbers = HashMap::new();
    let mut paths = Vec::new();
    for image in names {
        let stem = image.as_ref().file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let mut name = stem.clone();
        while !taken.insert(name.to_lowercase()) {
            let number = last_numbers.entry(stem.to_lowercase()).or_insert(1_usize);
            *number += 1;
            name = format!("{stem}-{number}");
        }
        paths.push(out.join(format!("{name}.{}", Image::extension(format))));
    }
    paths
}
