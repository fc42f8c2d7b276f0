use std::path::PathBuf;

use sconce::train::data::Dataset;
use sconce::train::output::sheet;
use sconce::train::{Evaluator, Ranks};
use sconce::{Error, Result};
use sconce_formats::text::expand_home;
use serde_json::json;

use super::image_model::{FLATTERED, Masking, Model, with_origin, with_origin_line};
use super::outputs::{Inputs, output_paths};
use crate::common::Common;
use crate::console::{Console, with_runtime};
use crate::data_args::DataArgs;

const SHEET_IMAGES: usize = 64;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sconce reconstruct facebook/vit-mae-base cat.jpg dog.jpg --out pictures")]
pub struct Args {
    #[command(flatten)]
    model: Model,
    /// Image files, or one folder or other data set
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<PathBuf>,
    #[command(flatten)]
    data_args: DataArgs,
    #[command(flatten)]
    masking: Masking,
    /// Take each image whole, at its own aspect and about the model's area
    #[arg(long)]
    keep_aspect: bool,
    /// Gets a PNG for each image, and sheet.png with the first 64 beside their originals
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

impl Args {
    fn dataset(&self, inputs: &[PathBuf], console: &Console) -> Result<Dataset> {
        for path in inputs {
            path.metadata().map_err(|cause| Error::reading(path, cause))?;
        }
        if let [only] = inputs {
            return self.data_args.open(only, console);
        }
        if self.data_args.split.is_some() {
            return Err(Error::input("`--split` chooses within one data set: give its folder, not several files"));
        }
        if let Some(folder) = inputs.iter().find(|path| path.is_dir()) {
            return Err(Error::input(format!("{} is a folder: give image files, or one folder", folder.display())));
        }
        Ok(Dataset::from_files(inputs.to_vec()))
    }
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    let inputs: Vec<PathBuf> = args.images.iter().map(|path| expand_home(path)).collect();
    let out = expand_home(&args.out);
    let dataset = args.dataset(&inputs, console)?;
    let blueprint = args.masking.apply(args.model.open(common, console)?)?;
    let names = (0..dataset.len()).map(|index| dataset.name(index));
    let paths = output_paths(names, blueprint.architecture.pixel_format(), &out);
    let sheet_path = out.join("sheet.png");
    let inputs = Inputs::new(&inputs);
    paths.iter().chain([&sheet_path]).try_for_each(|path| inputs.refuse_to_replace(path))?;

    let model = args.model.load(&blueprint, common, console, &Ranks::default())?;
    model.runtime().check_pins()?;
    std::fs::create_dir_all(&out)
        .map_err(|cause| Error::input(format!("cannot make the folder {}: {cause}", out.display())))?;
    let (mut groups, mut files) = (Vec::new(), Vec::new());
    let evaluator = Evaluator::new(&model).seed(common.seed.unwrap_or_default()).keep_aspect(args.keep_aspect);
    let result = evaluator.for_each(&dataset, |image| {
        groups.extend((groups.len() < SHEET_IMAGES).then(|| image.pictures()));
        files.push(paths[image.index].to_string_lossy());
        image.reconstruction.save(&paths[image.index])
    })?;
    sheet(&groups)?.save_png(&sheet_path)?;
    let mut value = with_runtime(&result, model.runtime());
    (value["files"], value["sheet"]) = (json!(files), json!(sheet_path.to_string_lossy()));
    let figure = match model.architecture().has_normalised_targets() {
        true => format!("loss {:.4} ({FLATTERED})", result.loss),
        false => format!("PSNR {:.2} dB", result.psnr),
    };
    let (images, skipped) = (result.images, result.skipped.len());
    let text = format!("{images} reconstructed ({skipped} skipped), {figure}: see {}", sheet_path.display());
    console.result(with_origin(value, &model), with_origin_line(text, &model));
    Ok(0)
}
