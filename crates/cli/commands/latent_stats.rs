use std::path::PathBuf;

use sconce::Result;
use sconce::train::checkpoint::open_model;
use sconce::train::{Evaluator, Ranks};
use sconce_formats::text::expand_home;

use super::image_model::{Images, load_encoder};
use crate::common::Common;
use crate::console::{Console, moving, with_runtime};
use crate::data_args::DataArgs;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sconce latent-stats runs/rae/final photos/ --out stat.pt")]
pub struct Args {
    /// An RAE: a run, a model folder, a checkpoint, or a YAML file, which need not name a trained decoder
    model: String,
    /// An image folder, tar shards, Parquet files, or an .npy or .npz array
    data: PathBuf,
    #[command(flatten)]
    data_args: DataArgs,
    #[command(flatten)]
    images: Images,
    /// The file to write, in the form of RAE's stat.pt
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Images in one pass. A batch that the device cannot take is split [default: automatic]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
}

pub fn run(args: &Args, common: &Common, console: &Console, ranks: &Ranks) -> Result<u8> {
    let (data, out) = (expand_home(&args.data), expand_home(&args.out));
    super::outputs::refuse_to_replace(&out, &[data.clone(), expand_home(args.model.as_ref())])?;
    let dataset = args.data_args.open(&data, console)?;
    // Only the encoder runs, and the statistics that the model names may be the ones about to be written.
    let blueprint = open_model(&args.model, &common.hub(console))?.encoder_only().with_latent_statistics(None)?;
    let model = load_encoder(&args.images.apply(blueprint)?, common, console, ranks)?;

    let bar = console.bar(dataset.len() as u64, "[{bar:30}] {pos}/{len} images  {eta} left");
    let evaluator = Evaluator::new(&model).ranks(ranks).batch(args.batch).on_progress(moving(&bar));
    let result = evaluator.write_latent_statistics(&dataset, &out)?;
    let (images, skipped) = (result.images, result.skipped.len());
    let text = format!("wrote the statistics of {images} images ({skipped} skipped) to {}", out.display());
    console.result(with_runtime(&result, model.runtime()), text);
    Ok(0)
}
