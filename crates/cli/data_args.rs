//! The flags that say how a data set is read.

use std::path::Path;

use sconce::Result;
use sconce::train::data::Dataset;

use crate::console::Console;

#[derive(clap::Args)]
pub struct DataArgs {}

impl DataArgs {
    pub fn open(&self, path: &Path, _console: &Console) -> Result<Dataset> {
        Dataset::open(path)
    }
}
