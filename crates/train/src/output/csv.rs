//! A table of each image's scores.

use std::io::Write;
use std::path::Path;

use sconce_runtime::Result;

use super::StagedFile;
use crate::metrics::ImageScores;

/// A CSV file with the columns `image,loss,psnr,ssim,mse,mae`, which appears at its path when finished.
#[derive(Debug)]
pub struct ScoresCsv(StagedFile);

impl ScoresCsv {
    /// Starts the table.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let mut file = StagedFile::create(path.as_ref())?;
        file.write(|file| writeln!(file, "image,loss,psnr,ssim,mse,mae"))?;
        Ok(Self(file))
    }

    /// Adds a row. A name that a spreadsheet would run as a formula gets an apostrophe in front.
    pub fn push(&mut self, name: &str, loss: f64, scores: &ImageScores) -> Result<()> {
        let ImageScores { psnr, ssim, mse, mae, .. } = scores;
        self.0.write(|file| writeln!(file, "{},{loss},{psnr},{ssim},{mse},{mae}", text_cell(name)))
    }

    /// Puts the file in place.
    pub fn finish(self) -> Result<()> {
        self.0.publish()
    }
}

/// Always quoted, since spreadsheets in some locales also split at semicolons and tabs.
fn text_cell(text: &str) -> String {
    let is_formula = text.starts_with(char::is_control)
        || text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    format!("\"{}{}\"", if is_formula { "'" } else { "" }, text.replace('"', "\"\""))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::testing::noise;

    #[test]
    fn names_are_quoted_and_never_formulas() {
        assert_eq!(text_cell("a,\"b\"\n花.png"), "\"a,\"\"b\"\"\n花.png\"");
        for name in ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r1", "  =1", "＝1"] {
            assert_eq!(text_cell(name), format!("\"'{name}\""));
        }
    }

    #[test]
    fn the_table_appears_when_finished() {
        let folder = tempfile::tempdir().unwrap();
        let (path, image) = (folder.path().join("scores.csv"), noise(1, 1, 0));
        let mut scores = ImageScores::of(&image, &image).unwrap();
        (scores.ssim, scores.mse, scores.mae) = (-0.5, 0.125, 0.75);
        let mut table = ScoresCsv::create(&path).unwrap();
        table.push("a.png", 0.25, &scores).unwrap();
        assert!(!path.exists());
        table.finish().unwrap();
        let expected = "image,loss,psnr,ssim,mse,mae\n\"a.png\",0.25,100,-0.5,0.125,0.75\n";
        assert_eq!(std::fs::read_to_string(&path).unwrap(), expected);
    }
}
