use std::path::{PathBuf, absolute};

use sconce::models::vision::{Dinov2, Lpips};
use sconce::train::data::read_npy_f32;
use sconce::train::output::EvaluationFiles;
use sconce::train::{Evaluator, Ranks};
use sconce::{Error, Result};
use sconce_formats::text::expand_home;

use super::image_model::{Model, describe_origin, with_origin};
use super::outputs::refuse_to_replace;
use crate::common::Common;
use crate::console::{Console, moving, table, with_runtime};
use crate::data_args::DataArgs;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  sconce eval facebook/vit-mae-base photos/
  sconce eval runs/quickstart/final shards/ --csv scores.csv --worst worst.png --save-npz samples.npz
  sconce eval runs/rae/final val/ --lpips vgg.pth --frechet")]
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
    /// Also score by LPIPS, with its heads from this file: weights/v0.1/vgg.pth of the lpips package
    #[arg(long, value_name = "HEADS")]
    lpips: Option<String>,
    /// The VGG16 under LPIPS: a Hub id, a folder or a file
    #[arg(long, value_name = "MODEL", default_value = Lpips::VGG16, requires = "lpips")]
    vgg: String,
    /// Also take the Fréchet distance on DINOv2's features, which is not FID
    #[arg(long)]
    frechet: bool,
    /// The DINOv2 for that: a Hub id or a folder
    #[arg(long, value_name = "MODEL", default_value = Dinov2::LARGE, requires = "frechet")]
    dinov2: String,
    /// Write every reconstruction, in the layout that FID tools read
    #[arg(long, value_name = "FILE")]
    save_npz: Option<PathBuf>,
    /// Write every image's scores
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Write a sheet of the images with the highest loss
    #[arg(long, value_name = "FILE.png")]
    worst: Option<PathBuf>,
}

pub fn run(args: &Args, common: &Common, console: &Console, ranks: &Ranks) -> Result<u8> {
    let data = expand_home(&args.data);
    let [npz, csv, worst] = [&args.save_npz, &args.csv, &args.worst].map(|path| path.as_deref().map(expand_home));
    let models = [&args.model.model, &args.vgg, &args.dinov2].into_iter().chain(&args.lpips);
    let models = models.map(|name| expand_home(name.as_ref()));
    let inputs: Vec<PathBuf> =
        models.chain([data.clone()]).chain(args.mask_noise.as_deref().map(expand_home)).collect();
    let outputs: Vec<&PathBuf> = [&npz, &csv, &worst].into_iter().flatten().collect();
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
    let model = args.model.load(common, console, ranks)?;
    let runtime = model.runtime();
    let hub = common.hub(console);
    let lpips = args.lpips.as_ref().map(|heads| Lpips::open(runtime, &args.vgg, heads, &hub)).transpose()?;
    let dinov2 = args.frechet.then(|| Dinov2::open(runtime, &args.dinov2, &hub)).transpose()?;
    runtime.check_pins()?;
    let mut evaluator = Evaluator::new(&model).ranks(ranks).batch(args.batch).seed(common.seed.unwrap_or_default());
    evaluator = dinov2.iter().fold(lpips.iter().fold(evaluator, Evaluator::lpips), Evaluator::frechet);
    if let Some((shape, values)) = noise {
        evaluator = evaluator.mask_noise(&shape, values)?;
    }
    let mut files = EvaluationFiles::default();
    if ranks.is_first() {
        npz.iter().try_for_each(|path| files.npz(path, model.image_size()))?;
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
        .chain(result.lpips.map(|lpips| ("LPIPS", format!("{lpips:.4}"))))
        .chain(result.frechet_dinov2.map(|distance| ("Fréchet", format!("{distance:.3} (on {})", args.dinov2))));
    let value = with_origin(with_runtime(&result, runtime), &model);
    console.result(value, table(rows.map(|(name, value)| [name.into(), value])));
    Ok(0)
}
