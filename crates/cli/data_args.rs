//! The flags that say how a data set is read.

use std::path::Path;

use sconce::Result;
use sconce::train::data::Dataset;

use crate::console::Console;

#[derive(clap::Args)]
pub struct DataArgs {
    /// Read only this split of the data, such as validation [default: all]
    #[arg(long, value_name = "NAME")]
    pub split: Option<String>,
}

impl DataArgs {
    /// Opens the data, and says what was taken and what was passed over.
    pub fn open(&self, path: &Path, console: &Console) -> Result<Dataset> {
        let dataset = Dataset::list(path, self.split.as_deref())?;
        for note in dataset.notes() {
            console.notice(note);
        }
        Ok(dataset)
    }
}
