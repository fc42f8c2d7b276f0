//! The flags that ask for LPIPS and the Fréchet distances.

use std::path::PathBuf;

use sconce::models::source::Hub;
use sconce::models::vision::{Dinov2, Inception, Lpips};
use sconce::{Result, Runtime};
use sconce_formats::text::expand_home;

#[derive(clap::Args)]
pub struct JudgeArgs {
    /// Also take FID, which between originals and their reconstructions is rFID
    #[arg(long)]
    fid: bool,
    /// Inception's weights for that [default: torch-fidelity's, from torch's cache or downloaded]
    #[arg(long, value_name = "FILE", requires = "fid")]
    inception: Option<String>,
    /// Also score by LPIPS, with its heads from this file [default: the lpips package's, or downloaded]
    #[arg(long, value_name = "HEADS")]
    lpips: Option<Option<String>>,
    /// The VGG16 under LPIPS: a Hub id, a folder or a file
    #[arg(long, value_name = "MODEL", default_value = Lpips::VGG16, requires = "lpips")]
    vgg: String,
    /// Also take the Fréchet distance on DINOv2's features, which is not FID
    #[arg(long)]
    frechet: bool,
    /// The DINOv2 for that: a Hub id or a folder
    #[arg(long, value_name = "MODEL", default_value = Dinov2::LARGE, requires = "frechet")]
    dinov2: String,
}

/// The networks that were asked for.
pub struct Judges {
    pub inception: Option<Inception>,
    pub lpips: Option<Lpips>,
    pub dinov2: Option<Dinov2>,
}

impl JudgeArgs {
    /// The files and folders that they may be read from.
    pub fn inputs(&self) -> impl Iterator<Item = PathBuf> {
        let names = [&self.vgg, &self.dinov2].into_iter().chain(self.lpips.iter().flatten()).chain(&self.inception);
        names.map(|name| expand_home(name.as_ref()))
    }

    pub fn open(&self, runtime: &Runtime, hub: &Hub) -> Result<Judges> {
        let lpips = |heads: &Option<String>| match heads {
            Some(heads) => Lpips::open(runtime, &self.vgg, heads, hub),
            None => Lpips::with_released_heads(runtime, &self.vgg, hub),
        };
        Ok(Judges {
            inception: self.fid.then(|| Inception::open(runtime, self.inception.as_deref(), hub)).transpose()?,
            lpips: self.lpips.as_ref().map(lpips).transpose()?,
            dinov2: self.frechet.then(|| Dinov2::open(runtime, &self.dinov2, hub)).transpose()?,
        })
    }

    /// The table's rows for their figures. `fid` comes with what it is called there.
    pub fn rows(
        &self,
        lpips: Option<f64>,
        frechet: Option<f64>,
        fid: (&'static str, Option<f64>),
    ) -> impl Iterator<Item = (&'static str, String)> {
        let rows = [
            lpips.map(|lpips| ("LPIPS", format!("{lpips:.4}"))),
            frechet.map(|distance| ("Fréchet", format!("{distance:.3} (on {})", self.dinov2))),
            fid.1.map(|distance| (fid.0, format!("{distance:.3}"))),
        ];
        rows.into_iter().flatten()
    }
}
