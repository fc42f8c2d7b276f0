use std::path::PathBuf;

use sconce::Result;
use sconce::models::vision::{PixelFormat, Resolution, Window};
use sconce::train::Comparison;
use sconce_formats::text::expand_home;

use super::judges::{JudgeArgs, Judges};
use crate::common::Common;
use crate::console::{Console, moving, table, with_runtime};
use crate::data_args::DataArgs;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  sconce compare originals.npz samples.npz --fid
  sconce compare photos/val pictures --image-size 256 --fid --lpips")]
pub struct Args {
    /// An image folder, tar shards, Parquet files, or an .npy or .npz array
    data: PathBuf,
    /// The set to score against it. Images are paired by name, or else by order
    other: PathBuf,
    /// Read only this split of the first set, such as validation [default: all]
    #[arg(long, value_name = "NAME")]
    split: Option<String>,
    /// The same for the second set
    #[arg(long, value_name = "NAME")]
    other_split: Option<String>,
    /// First bring both sets to this size by ADM's centre crop [default: each image as it is]
    #[arg(long, value_name = "N|HxW")]
    image_size: Option<Resolution>,
    /// The channels of the images
    #[arg(long, value_name = "N", default_value_t = 3)]
    channels: usize,
    /// Read images at their own depth, with these stored values as black and white
    #[arg(long, value_name = "BLACK,WHITE", allow_hyphen_values = true)]
    window: Option<Window>,
    #[command(flatten)]
    judges: JudgeArgs,
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    let format = PixelFormat::new(args.channels, args.window)?;
    let first = DataArgs { split: args.split.clone() }.open(&expand_home(&args.data), console)?;
    let second = DataArgs { split: args.other_split.clone() }.open(&expand_home(&args.other), console)?;
    let runtime = common.runtime_options(console)?.open()?;
    let Judges { inception, lpips, dinov2 } = args.judges.open(&runtime, &common.hub(console))?;
    runtime.check_pins()?;

    let bar = console.bar(first.len().max(second.len()) as u64, "[{bar:30}] {pos}/{len} images  {eta} left");
    let mut comparison = Comparison::new(&runtime).format(format).crop(args.image_size).on_progress(moving(&bar));
    comparison = lpips.iter().fold(comparison, Comparison::lpips);
    comparison = dinov2.iter().fold(comparison, Comparison::frechet);
    comparison = inception.iter().fold(comparison, Comparison::fid);
    let result = comparison.run(&first, &second)?;

    let rows = [
        Some(("images", format!("{} and {} ({} skipped)", result.images, result.other_images, result.skipped.len()))),
        result.psnr.map(|psnr| ("PSNR", format!("{psnr:.3} dB"))),
        result.ssim.map(|ssim| ("SSIM", format!("{ssim:.4}"))),
        result.mse.map(|mse| ("MSE", format!("{mse:.6}"))),
        result.mae.map(|mae| ("MAE", format!("{mae:.6}"))),
    ];
    let rows =
        rows.into_iter().flatten().chain(args.judges.rows(result.lpips, result.frechet_dinov2, ("FID", result.fid)));
    console.result(with_runtime(&result, &runtime), table(rows.map(|(name, value)| [name.into(), value])));
    Ok(0)
}
