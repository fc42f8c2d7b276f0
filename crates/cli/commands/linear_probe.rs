use std::path::PathBuf;

use sconce::Result;
use sconce::models::vision::Pooling;
use sconce::train::checkpoint::open_encoder;
use sconce::train::config::DataConfig;
use sconce::train::{Evaluator, ProbeData, ProbeOptions, Probed, Ranks};
use sconce_formats::text::expand_home;

use super::image_model::{Images, load_encoder};
use crate::common::Common;
use crate::console::{Console, moving, table, with_runtime};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  sconce linear-probe facebook/dinov2-small photos/
  sconce linear-probe runs/mae photos/train --val photos/val --pool mean")]
pub struct Args {
    /// A ViT-MAE, an RAE or a lone encoder: a Hub id, a folder, a run, a checkpoint, or an RAE YAML file
    model: String,
    /// Images with classes, in a training and a validation split
    data: PathBuf,
    /// The split of the data to fit on [default: train]
    #[arg(long, value_name = "NAME")]
    split: Option<String>,
    /// The images to score on [default: the data's validation split]
    #[arg(long, value_name = "DATA")]
    val: Option<PathBuf>,
    /// Score on this many training images instead, which are set aside
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with = "val")]
    holdout: usize,
    /// What describes an image [default: the class token, or for an RAE or an encoder without one the mean]
    #[arg(long, value_enum)]
    pool: Option<Pool>,
    /// The nearest training images that vote
    #[arg(long, value_name = "K", default_value_t = ProbeOptions::default().neighbours)]
    neighbours: usize,
    /// The linear classifier's penalty, which is 1/C in scikit-learn
    #[arg(long, value_name = "FACTOR", default_value_t = ProbeOptions::default().l2)]
    l2: f64,
    /// Images in one pass. A batch that the device cannot take is split [default: automatic]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    #[command(flatten)]
    images: Images,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Pool {
    /// The class token
    Class,
    /// The mean of the patches
    Mean,
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    let mut config = DataConfig::default();
    config.train = Some(expand_home(&args.data));
    config.split.clone_from(&args.split);
    config.val = args.val.as_deref().map(expand_home);
    config.holdout = args.holdout;
    let data = ProbeData::open(&config)?;
    data.notes().iter().for_each(|note| console.notice(note));
    let blueprint = args.images.apply(open_encoder(&args.model, &common.hub(console))?)?;
    let model = load_encoder(&blueprint, common, console, &Ranks::default())?;

    let mut options = ProbeOptions::default();
    options.neighbours = args.neighbours;
    options.l2 = args.l2;
    options.pooling = args.pool.map(|pool| match pool {
        Pool::Class => Pooling::Class,
        Pool::Mean => Pooling::Mean,
    });
    let bar = console.bar(data.images() as u64, "[{bar:30}] {pos}/{len} images  {eta} left");
    let result = Evaluator::new(&model).batch(args.batch).on_progress(moving(&bar)).linear_probe(&data, &options)?;

    let Probed { images, val_images, classes, knn_accuracy, linear_accuracy, .. } = result;
    let rows = [
        ("images", format!("{images} to fit and {val_images} to score ({} skipped)", result.skipped.len())),
        ("classes", classes.to_string()),
        ("k-NN", format!("{:.2}%", 100.0 * knn_accuracy)),
        ("linear", format!("{:.2}%", 100.0 * linear_accuracy)),
    ];
    console.result(with_runtime(&result, model.runtime()), table(rows.map(|(name, value)| [name.into(), value])));
    Ok(0)
}
