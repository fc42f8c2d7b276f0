//! A table of each image's scores.

use std::path::Path;

use sconce_runtime::Result;

use crate::metrics::ImageScores;
use csv::{QuoteStyle, WriterBuilder};
use sconce_formats::staged::StagedFile;

const HEADING: [&str; 7] = ["image", "loss", "psnr", "ssim", "mse", "mae", "lpips"];

/// A CSV file with the columns `image,loss,psnr,ssim,mse,mae` and, if the scores have it, `lpips`. It appears at its
/// path when finished.
#[derive(Debug)]
pub(crate) struct ScoresCsv {
    file: StagedFile,
    has_heading: bool,
}

impl ScoresCsv {
    /// Starts the table.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { file: StagedFile::create(path.as_ref())?, has_heading: false })
    }

    /// Adds a row. A name that a spreadsheet would run as a formula gets an apostrophe in front.
    pub fn push(&mut self, name: &str, loss: f64, scores: &ImageScores) -> Result<()> {
        let ImageScores { psnr, ssim, mse, mae, lpips, .. } = scores;
        let figures: Vec<f64> = [loss, *psnr, *ssim, *mse, *mae].into_iter().chain(*lpips).collect();
        if !self.has_heading {
            self.write_row(QuoteStyle::Necessary, &HEADING[..=figures.len()])?;
            self.has_heading = true;
        }
        let mut row = vec![as_text(name)];
        row.extend(figures.iter().map(f64::to_string));
        // Spreadsheets in some locales also split at semicolons and tabs, so names are quoted without need too.
        self.write_row(QuoteStyle::NonNumeric, &row)
    }

    fn write_row(&mut self, style: QuoteStyle, cells: &[impl AsRef<[u8]>]) -> Result<()> {
        self.file.write(|file| {
            let mut writer = WriterBuilder::new().quote_style(style).from_writer(file);
            writer.write_record(cells)?;
            writer.flush()
        })
    }

    /// Puts the file in place.
    pub fn finish(self) -> Result<()> {
        self.file.publish()
    }
}

fn as_text(text: &str) -> String {
    let is_formula = text.starts_with(char::is_control)
        || text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    if is_formula { format!("'{text}") } else { text.into() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::testing::noise;

    #[test]
    fn names_are_never_formulas() {
        for name in ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r1", "  =1", "＝1"] {
            assert_eq!(as_text(name), format!("'{name}"));
        }
    }

    #[test]
    fn the_table_appears_when_finished_with_its_names_quoted() {
        let folder = tempfile::tempdir().unwrap();
        let (path, image) = (folder.path().join("scores.csv"), noise(1, 1, 0));
        let mut scores = ImageScores::of(&image, &image).unwrap();
        (scores.ssim, scores.mse, scores.mae) = (-0.5, 0.125, 0.75);
        let mut table = ScoresCsv::create(&path).unwrap();
        table.push("a,\"b\"\n花.png", 0.25, &scores).unwrap();
        assert!(!path.exists());
        table.finish().unwrap();
        let expected = "image,loss,psnr,ssim,mse,mae\n\"a,\"\"b\"\"\n花.png\",0.25,100,-0.5,0.125,0.75\n";
        assert_eq!(std::fs::read_to_string(&path).unwrap(), expected);
    }
}
