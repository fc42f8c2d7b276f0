//! The files that an evaluation can leave.

use std::path::{Path, PathBuf};

use sconce_models::vision::Architecture;
use sconce_runtime::Result;

use super::{NpzWriter, ScoresCsv, sheet};
use crate::Evaluated;
use sconce_formats::staged::StagedFile;

const WORST_CASES: usize = 12;

/// Any of an `.npz` of reconstructions, one of originals, a CSV of scores and a sheet of the worst cases, written as results come.
///
/// Each path is tried at once, so a bad one fails before any work. A file appears only on [`Self::finish`].
#[derive(Default)]
pub struct EvaluationFiles {
    npz: Option<NpzWriter>,
    originals: Option<NpzWriter>,
    csv: Option<ScoresCsv>,
    worst: Option<(PathBuf, Vec<Evaluated>)>,
}

impl EvaluationFiles {
    /// Keeps every reconstruction of a `model`, in the layout that FID tools read.
    pub fn npz(&mut self, path: &Path, model: &Architecture) -> Result<()> {
        NpzWriter::create(path, model.size(), model.pixel_format()).map(|writer| self.npz = Some(writer))
    }

    /// Keeps every image as the `model` got it, in that layout too.
    pub fn originals(&mut self, path: &Path, model: &Architecture) -> Result<()> {
        NpzWriter::create(path, model.size(), model.pixel_format()).map(|writer| self.originals = Some(writer))
    }

    /// Keeps every image's scores.
    pub fn csv(&mut self, path: &Path) -> Result<()> {
        ScoresCsv::create(path).map(|writer| self.csv = Some(writer))
    }

    /// Keeps a PNG sheet of the twelve images with the highest loss.
    pub fn worst(&mut self, path: &Path) -> Result<()> {
        StagedFile::create(path).map(|_| self.worst = Some((path.into(), Vec::new())))
    }

    /// Adds the result for the image called `name`.
    pub fn push(&mut self, name: &str, image: Evaluated) -> Result<()> {
        self.npz.iter_mut().try_for_each(|npz| npz.push(&image.reconstruction))?;
        self.originals.iter_mut().try_for_each(|npz| npz.push(&image.original))?;
        self.csv.iter_mut().try_for_each(|csv| csv.push(name, image.loss, &image.scores))?;
        if let Some((_, worst)) = &mut self.worst {
            worst.insert(worst.partition_point(|other| other.loss >= image.loss), image);
            worst.truncate(WORST_CASES);
        }
        Ok(())
    }

    /// Puts the files in their places.
    pub fn finish(self) -> Result<()> {
        self.npz.map_or(Ok(()), NpzWriter::finish)?;
        self.originals.map_or(Ok(()), NpzWriter::finish)?;
        self.csv.map_or(Ok(()), ScoresCsv::finish)?;
        self.worst.map_or(Ok(()), |(path, worst)| {
            sheet(&worst.iter().map(Evaluated::pictures).collect::<Vec<_>>())?.save_png(path)
        })
    }
}
