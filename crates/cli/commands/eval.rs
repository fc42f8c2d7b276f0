use std::path::{PathBuf, absolute};

use sconce::train::data::read_npy_f32;
use sconce::train::output::EvaluationFiles;
use sconce::train::{Evaluator, Ranks};
use sconce::{Error, Result};
use sconce_formats::text::expand_home;

use super::image_model::{FLATTERED, Masking, Model, describe_origin, with_origin};
use super::judges::{JudgeArgs, Judges};
use super::outputs::refuse_to_replace;
use crate::common::Common;
use crate::console::{Console, moving, table, with_runtime};
use crate::data_args::DataArgs;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  sconce eval facebook/vit-mae-base photos/
  sconce eval runs/quickstart/final shards/ --csv scores.csv --worst worst.png --save-npz samples.npz
  sconce eval runs/rae/final val/ --fid --lpips")]
pub struct Args {
    #[command(flatten)]
    model: Model,
    /// An image folder, tar shards, Parquet files, or an .npy or .npz array
    data: PathBuf,
    #[command(flatten)]
    data_args: DataArgs,
    /// Images in one pass. A batch that the device cannot take is split [default: automatic]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// Fix ViT-MAE's masks: row i of this array is image i's noise
    #[arg(long, value_name = "FILE.npy")]
    mask_noise: Option<PathBuf>,
    #[command(flatten)]
    masking: Masking,
    /// Take each image whole, at its own aspect and about the model's area
    #[arg(long, conflicts_with_all = ["mask_noise", "save_npz", "save_originals"])]
    keep_aspect: bool,
    #[command(flatten)]
    judges: JudgeArgs,
    /// Write every reconstruction, in the layout that FID tools read
    #[arg(long, value_name = "FILE")]
    save_npz: Option<PathBuf>,
    /// Write every image as the model got it, in the same layout
    #[arg(long, value_name = "FILE")]
    save_originals: Option<PathBuf>,
    /// Write every image's scores
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Write a sheet of the images with the highest loss
    #[arg(long, value_name = "FILE.png")]
    worst: Option<PathBuf>,
}

pub fn run(args: &Args, common: &Common, console: &Console, ranks: &Ranks) -> Result<u8> {
    let data = expand_home(&args.data);
    let named = [&args.save_npz, &args.save_originals, &args.csv, &args.worst];
    let [npz, originals, csv, worst] = named.map(|path| path.as_deref().map(expand_home));
    let mut inputs = vec![expand_home(args.model.model.as_ref()), data.clone()];
    inputs.extend(args.judges.inputs().chain(args.mask_noise.as_deref().map(expand_home)));
    let outputs: Vec<&PathBuf> = [&npz, &originals, &csv, &worst].into_iter().flatten().collect();
    for (index, output) in outputs.iter().enumerate() {
        refuse_to_replace(output, &inputs)?;
        if outputs[..index].iter().any(|earlier| absolute(earlier).ok() == absolute(output).ok()) {
            return Err(Error::input(format!("{} is named for two outputs", output.display())));
        }
    }
    let (dataset, noise) = (
        args.data_args.open(&data, console)?,
        args.mask_noise.as_deref().map(expand_home).map(read_npy_f32).transpose()?,
    );
    let blueprint = args.masking.apply(args.model.open(common, console)?)?;
    let model = args.model.load(&blueprint, common, console, ranks)?;
    let runtime = model.runtime();
    let Judges { inception, lpips, dinov2 } = args.judges.open(runtime, &common.hub(console))?;
    runtime.check_pins()?;
    let mut evaluator = Evaluator::new(&model).ranks(ranks).batch(args.batch).seed(common.seed.unwrap_or_default());
    evaluator = lpips.iter().fold(evaluator.keep_aspect(args.keep_aspect), Evaluator::lpips);
    evaluator = dinov2.iter().fold(evaluator, Evaluator::frechet);
    evaluator = inception.iter().fold(evaluator, Evaluator::fid);
    if let Some((shape, values)) = noise {
        evaluator = evaluator.mask_noise(&shape, values)?;
    }
    let mut files = EvaluationFiles::default();
    if ranks.is_first() {
        npz.iter().try_for_each(|path| files.npz(path, model.architecture()))?;
        originals.iter().try_for_each(|path| files.originals(path, model.architecture()))?;
        csv.iter().try_for_each(|path| files.csv(path))?;
        worst.iter().try_for_each(|path| files.worst(path))?;
    }

    let bar = console.bar(dataset.len() as u64, "[{bar:30}] {pos}/{len} images  {eta} left");
    let evaluator = evaluator.on_progress(moving(&bar));
    let result = match outputs.is_empty() {
        true => evaluator.run(&dataset),
        false => evaluator.for_each(&dataset, |image| files.push(&dataset.name(image.index), image)),
    }?;
    files.finish()?;
    let rows = [
        ("images", format!("{} ({} skipped)", result.images, result.skipped.len())),
        ("batch", format!("{} ({})", result.batch, result.bound_by)),
        ("loss", format!("{:.6}", result.loss)),
        ("PSNR", format!("{:.3} dB", result.psnr)),
        ("SSIM", format!("{:.4}", result.ssim)),
        ("MSE", format!("{:.6}", result.mse)),
        ("MAE", format!("{:.6}", result.mae)),
        ("R²", format!("{:.4}", result.r2)),
    ];
    let rows = (describe_origin(&model).map(|origin| ("weights", origin)).into_iter())
        .chain(rows)
        .chain(args.judges.rows(result.lpips, result.frechet_dinov2, ("rFID", result.fid)))
        .chain(
            model.architecture().has_normalised_targets().then(|| ("note", format!("compare by loss: {FLATTERED}"))),
        );
    let value = with_origin(with_runtime(&result, runtime), &model);
    console.result(value, table(rows.map(|(name, value)| [name.into(), value])));
    Ok(0)
}
