//! The images that a run could not read.

use std::collections::HashSet;

use sconce_runtime::Error;

use crate::data::Skipped;

/// Each unreadable image once, in the order in which they were met.
#[derive(Default)]
pub(super) struct Skips {
    files: Vec<Skipped>,
    listed: HashSet<String>,
    /// The paths of those that training asked for.
    in_training: HashSet<String>,
}

impl Skips {
    /// Returns whether it was not listed yet.
    pub(super) fn add(&mut self, file: &Skipped) -> bool {
        let is_new = self.listed.insert(file.path.clone());
        if is_new {
            self.files.push(file.clone());
        }
        is_new
    }

    /// Counts a training image, and returns how many different ones there have been.
    pub(super) fn count_in_training(&mut self, file: &Skipped) -> usize {
        self.in_training.insert(file.path.clone());
        self.in_training.len()
    }

    pub(super) fn into_files(self) -> Vec<Skipped> {
        self.files
    }
}

/// The error for more than `tolerated` unreadable ones among the `images` of the training or the validation `set`.
pub(crate) fn too_many_unreadable(set: &str, images: usize, tolerated: usize, example: &Skipped) -> Error {
    let Skipped { path, reason } = example;
    Error::input(format!("more than {tolerated} of the {images} {set} images are unreadable, such as {path}: {reason}"))
        .advise("Restore them, or raise `data.max_unreadable`")
}
