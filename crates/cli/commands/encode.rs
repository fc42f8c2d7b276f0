use std::num::NonZeroUsize;
use std::path::PathBuf;

use sconce::Result;
use sconce::train::checkpoint::open_encoder;
use sconce::train::{EncodeOptions, Encoded, Evaluator, Ranks};
use sconce_formats::text::expand_home;

use super::image_model::{Images, Masking, Statistics, load_encoder};
use crate::common::Common;
use crate::console::{Console, moving, table, with_runtime};
use crate::data_args::DataArgs;
use crate::journal;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sconce encode runs/rae photos/ --split train --out latents --flip")]
pub struct Args {
    /// An RAE, a ViT-MAE or a lone encoder: a Hub id, a folder, a run, a checkpoint, or an RAE YAML file
    model: String,
    /// An image folder, tar shards, Parquet files, or an .npy or .npz array
    data: PathBuf,
    #[command(flatten)]
    data_args: DataArgs,
    /// Gets the shards, and index.jsonl with each row's image
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Also encode the mirrored images, as `latents_flip`
    #[arg(long)]
    flip: bool,
    /// Keep the shards that an interrupted job has written
    #[arg(long)]
    resume: bool,
    /// Images in a shard [default: 1000, or as many as take 256 MiB]
    #[arg(long, value_name = "N")]
    shard_size: Option<NonZeroUsize>,
    /// Images in one pass. A batch that the device cannot take is split [default: automatic]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    #[command(flatten)]
    images: Images,
    #[command(flatten)]
    masking: Masking,
    #[command(flatten)]
    statistics: Statistics,
}

pub fn run(args: &Args, common: &Common, console: &Console, ranks: &Ranks) -> Result<u8> {
    let (dataset, out) = (args.data_args.open(&expand_home(&args.data), console)?, expand_home(&args.out));
    let blueprint = args.images.apply(open_encoder(&args.model, &common.hub(console))?)?;
    let model = load_encoder(&args.statistics.apply(args.masking.apply(blueprint)?)?, common, console, ranks)?;

    let mut options = EncodeOptions::default();
    options.flip = args.flip;
    options.resume = args.resume || journal::is_restart();
    options.shard_size = args.shard_size;
    let bar = console.bar(dataset.len() as u64, "[{bar:30}] {pos}/{len} images  {eta} left");
    let evaluator = Evaluator::new(&model).ranks(ranks).batch(args.batch).seed(common.seed.unwrap_or_default());
    let result = evaluator.on_progress(moving(&bar)).encode(&dataset, &out, &options)?;

    let Encoded { images, shape, shards, resumed_shards, classes, standardised, .. } = result;
    let rows = [
        ("images", format!("{images} ({} skipped)", result.skipped.len())),
        ("latents", format!("{shape:?}, {}", if standardised { "standardised" } else { "without statistics" })),
        (
            "labels",
            classes.map_or("none: found no class folders, and no whole-number labels".into(), |count| {
                format!("{count} classes")
            }),
        ),
        ("shards", format!("{shards} in {} ({resumed_shards} were there already)", out.display())),
    ];
    console.result(with_runtime(&result, model.runtime()), table(rows.map(|(name, value)| [name.into(), value])));
    Ok(0)
}
