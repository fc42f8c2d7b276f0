use std::collections::HashSet;
use std::path::{Path, PathBuf};

use sconce::models::source::expand_home;
use sconce::train::Evaluator;
use sconce::train::data::Dataset;
use sconce::train::output::sheet;
use sconce::{Error, Result};
use serde_json::json;

use super::eval::Model;
use crate::common::Common;
use crate::console::{Console, with_runtime};
use crate::data_args::DataArgs;

const SHEET_IMAGES: usize = 64;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sconce reconstruct facebook/vit-mae-base cat.jpg dog.jpg --out pictures")]
pub struct Args {
    #[command(flatten)]
    model: Model,
    /// Image files, or one folder of them
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<PathBuf>,
    #[command(flatten)]
    data_args: DataArgs,
    /// Gets a PNG for each image, and sheet.png with the first 64 beside their originals
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

/// Fails if writing `output` would destroy one of `inputs`.
pub fn refuse_to_replace(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    let Ok(existing) = output.canonicalize() else { return Ok(()) };
    match inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| existing.starts_with(input))) {
        true => Err(Error::input(format!(
            "{} is among the inputs and would be overwritten: choose another place",
            output.display()
        ))),
        false => Ok(()),
    }
}

/// A file for each image, named after it. Names that would clash get a number.
fn output_paths(dataset: &Dataset, out: &Path) -> Vec<PathBuf> {
    let mut taken = HashSet::from(["sheet".to_owned()]);
    let path = |index| {
        let stem = Path::new(&dataset.name(index)).file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let numbered = (1..).map(|number| if number == 1 { stem.clone() } else { format!("{stem}-{number}") });
        out.join(format!(
            "{}.png",
            numbered.into_iter().find(|name| taken.insert(name.to_lowercase())).unwrap_or_default()
        ))
    };
    (0..dataset.len()).map(path).collect()
}

pub fn run(args: &Args, common: &Common, console: &Console) -> Result<u8> {
    let (inputs, out): (Vec<PathBuf>, _) =
        (args.images.iter().map(|path| expand_home(path)).collect(), expand_home(&args.out));
    inputs.iter().try_for_each(|path| path.metadata().map(drop).map_err(|cause| Error::reading(path, cause)))?;
    let dataset = match &inputs[..] {
        [folder] if folder.is_dir() => args.data_args.open(folder, console)?,
        files => Dataset::from_files(files.to_vec()),
    };
    let (paths, sheet_path) = (output_paths(&dataset, &out), out.join("sheet.png"));
    paths.iter().chain([&sheet_path]).try_for_each(|path| refuse_to_replace(path, &inputs))?;

    let model = args.model.load(common, console)?;
    std::fs::create_dir_all(&out)
        .map_err(|cause| Error::input(format!("cannot make the folder {}: {cause}", out.display())))?;
    let (mut groups, mut files) = (Vec::new(), Vec::new());
    let result = Evaluator::new(&model).seed(common.seed.unwrap_or_default()).for_each(&dataset, |image| {
        groups.extend((groups.len() < SHEET_IMAGES).then(|| image.pictures()));
        files.push(paths[image.index].to_string_lossy());
        image.reconstruction.save_png(&paths[image.index])
    })?;
    sheet(&groups)?.save_png(&sheet_path)?;
    let mut value = with_runtime(&result, model.runtime());
    (value["files"], value["sheet"]) = (json!(files), json!(sheet_path.to_string_lossy()));
    console.result(
        value,
        format_args!("{} reconstructed, PSNR {:.2} dB: see {}", result.images, result.psnr, sheet_path.display()),
    );
    Ok(0)
}
