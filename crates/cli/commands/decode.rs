use std::path::PathBuf;

use sconce::models::vision::Resolution;
use sconce::train::latents::Latents;
use sconce::train::{Decoded, Evaluator, Ranks};
use sconce::{Error, Result};
use sconce_formats::text::expand_home;

use super::image_model::{Model, Statistics, with_origin, with_origin_line};
use super::outputs::{Inputs, output_paths};
use crate::common::Common;
use crate::console::{Console, moving, with_runtime};
use crate::journal;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  sconce decode runs/rae latents/ --out pictures
  sconce decode runs/rae samples.npy --out pictures --latent-statistics stat.pt")]
pub struct Args {
    #[command(flatten)]
    model: Model,
    /// The folder that `encode` wrote, one shard, or an .npy array of [N, C, h, w]
    latents: PathBuf,
    /// Gets a PNG for each latent
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Keep the pictures that an interrupted job has written
    #[arg(long)]
    resume: bool,
    /// Latents in one pass. A batch that the device cannot take is split [default: automatic]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    #[command(flatten)]
    statistics: Statistics,
}

pub fn run(args: &Args, common: &Common, console: &Console, ranks: &Ranks) -> Result<u8> {
    let (source, out) = (expand_home(&args.latents), expand_home(&args.out));
    let latents = Latents::open(&source)?;
    let blueprint = args.model.open(common, console)?;
    let ([channels, down, across], patch) = (latents.shape(), blueprint.architecture.decoder_patch());
    let size = Resolution::from([down, across].map(|count| count.saturating_mul(patch)));
    if args.model.images.image_size.is_some_and(|asked| asked != size) {
        return Err(Error::input(format!("`--image-size` does not fit these latents, which draw {size} pixels")));
    }
    // Latents of another shape altogether are refused for that, and not for their size.
    let fits = channels == blueprint.architecture.encoder.stack.width;
    let blueprint = args.statistics.apply(if fits { blueprint.at_size(size)? } else { blueprint })?;
    let paths = output_paths(latents.names().iter(), blueprint.architecture.pixel_format(), &out);
    let inputs = Inputs::new(&[source]);
    paths.iter().try_for_each(|path| inputs.refuse_to_replace(path))?;
    let resume = args.resume || journal::is_restart();
    if let Some(path) = paths.iter().find(|path| !resume && ranks.is_first() && path.exists()) {
        return Err(Error::input(format!(
            "{} exists: go on with `--resume`, or choose another folder",
            path.display()
        )));
    }
    let model = args.model.load(&blueprint, common, console, ranks)?;
    model.runtime().check_pins()?;

    let bar = console.bar(paths.len() as u64, "[{bar:30}] {pos}/{len} images  {eta} left");
    let evaluator = Evaluator::new(&model).ranks(ranks).batch(args.batch).on_progress(moving(&bar));
    let result @ Decoded { images, resumed, size, .. } = evaluator.decode(&latents, &paths, resume)?;
    let text = format!("{images} pictures of {size} are in {} ({resumed} were there already)", out.display());
    console.result(with_origin(with_runtime(&result, model.runtime()), &model), with_origin_line(text, &model));
    Ok(0)
}
