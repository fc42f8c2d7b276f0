//! A table of each image's scores.

use std::io::Write;
use std::path::Path;

use sconce_runtime::Result;

use crate::metrics::ImageScores;
use sconce_formats::staged::StagedFile;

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
        let (heading, lpips) = lpips.map_or(("", String::new()), |lpips| (",lpips", format!(",{lpips}")));
        if !std::mem::replace(&mut self.has_heading, true) {
            self.file.write(|file| writeln!(file, "image,loss,psnr,ssim,mse,mae{heading}"))?;
        }
        self.file.write(|file| writeln!(file, "{},{loss},{psnr},{ssim},{mse},{mae}{lpips}", text_cell(name)))
    }

    /// Puts the file in place.
    pub fn finish(self) -> Result<()> {
        self.file.publish()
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
