//! Checkpoints of the original MAE release. They have no config: sizes are the tensors', and settings are in `args`.

use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, Result};
use serde_json::{Value, json};

use super::names::Naming;
use super::settings::Settings;
use super::source::{Part, absent, unwrapped};
use crate::vision::{Architecture, EncoderConfig, Stack, Task};

pub(super) const EPSILON: f64 = 1e-6;
/// The start of each released model's name, its width and its patch.
const RELEASED: [(&str, usize, usize); 3] =
    [("vit_base_patch16", 768, 16), ("vit_large_patch16", 1024, 16), ("vit_huge_patch14", 1280, 14)];
const RELEASED_DECODER_WIDTH: usize = 512;
const WITH_A_CONFIG: &str = "put it in a folder as pytorch_model.bin, beside a config.json";

fn stack(file: &WeightFile, blocks: &str, heads: impl Fn(usize) -> usize) -> Option<Stack> {
    let tensors = unwrapped(file);
    let shape = |index: usize| {
        let wanted = format!("{blocks}{index}.mlp.fc1.weight");
        tensors
            .iter()
            .find(|(name, _)| name.strip_suffix(&wanted).is_some_and(|rest| rest.is_empty() || rest.ends_with('.')))
            .map(|(_, tensor)| &tensor.shape)
    };
    let [mlp, width] = shape(0)?[..] else { return None };
    Some(Stack {
        width,
        layers: (0..).take_while(|index| shape(*index).is_some()).count(),
        heads: heads(width),
        mlp,
        epsilon: EPSILON,
    })
}

pub(super) fn encoder_sizes(file: &WeightFile) -> Result<EncoderConfig> {
    let last_dims = |suffix: &str, back: usize| {
        let tensor = file
            .tensors()
            .iter()
            .find(|tensor| tensor.name == suffix || tensor.name.ends_with(&format!(".{suffix}")))?;
        tensor.shape.iter().rev().nth(back).copied()
    };
    // Base and Large have heads of 64, and Huge has 16 heads.
    let config = stack(file, Naming::ORIGINAL_ENCODER.blocks, |width| (width / 64).clamp(1, 16)).and_then(|stack| {
        let (patch, positions) = (last_dims("patch_embed.proj.weight", 0)?, last_dims("pos_embed", 1)?);
        let mut config = EncoderConfig::mae(stack);
        config.patch = patch;
        config.size = patch.saturating_mul(positions.saturating_sub(1).isqrt());
        config.set_channels(last_dims("patch_embed.proj.weight", 2)?).ok()?;
        Some(config)
    });
    let advice = "a weight file alone is a model only in the original MAE layout. Name its folder with config.json, or its RAE YAML file";
    config.ok_or_else(|| Error::reading(file.path(), advice))
}

/// The training arguments, where the release or Lightning saves them. They are empty if there are none.
fn arguments(file: &WeightFile) -> Result<Settings> {
    let place = |key| format!("`{key}` in {}", file.path().display());
    for key in ["args", "hyper_parameters"] {
        if let Some(values) = file.metadata_value(key)?.filter(Value::is_object) {
            return Settings::new(values, place(key));
        }
    }
    Settings::new(json!({}), place("args"))
}

/// No tensor shows the number of heads, so outside the released sizes it is a guess unless `key` gives it.
fn set_heads(stack: &mut Stack, args: &Settings, key: &str, is_released: bool, notes: &mut Vec<String>) -> Result<()> {
    stack.heads = args.get(key, stack.heads)?;
    if !args.has(key) && !is_released {
        let guess = format!("it is taken to be {}. If that is wrong, {WITH_A_CONFIG}", stack.heads);
        notes.push(args.describe(key, guess));
    }
    Ok(())
}

pub(super) fn encoder(file: &WeightFile, notes: &mut Vec<String>) -> Result<EncoderConfig> {
    let mut encoder = encoder_sizes(file)?;
    let args = arguments(file)?;
    let EncoderConfig { stack: Stack { width, .. }, patch, size, .. } = encoder;
    if args.side("input_size", size)? != size {
        let error = args.refuse("input_size", format!("the position table is for {size} pixels"));
        return Err(error.advise(format!("To run it at {size}, {WITH_A_CONFIG}")));
    }
    let is_released = RELEASED.iter().any(|(_, released, _)| *released == width);
    set_heads(&mut encoder.stack, &args, "num_heads", is_released, notes)?;
    if let Some(Value::String(model)) = args.optional("model")? {
        let name = model.trim_start_matches("mae_");
        if !RELEASED.iter().any(|known| name.starts_with(known.0) && (known.1, known.2) == (width, patch)) {
            let problem = format!("it is run as a plain ViT of the tensors' width {width} and patch {patch}");
            notes.push(args.describe("model", problem));
        }
    }
    Ok(encoder)
}

pub(super) fn architecture(file: &WeightFile, notes: &mut Vec<String>) -> Result<Architecture> {
    let encoder = encoder(file, notes)?;
    let mut decoder =
        stack(file, Naming::ORIGINAL_DECODER.blocks, |_| 16).ok_or_else(|| absent(file, Part::Decoder))?;
    let args = arguments(file)?;
    let is_released = decoder.width == RELEASED_DECODER_WIDTH;
    set_heads(&mut decoder, &args, "decoder_num_heads", is_released, notes)?;
    let mut architecture = Architecture::mae(encoder, decoder);
    if let Task::Mae { mask_ratio, normalised_targets, .. } = &mut architecture.task {
        *mask_ratio = args.get("mask_ratio", *mask_ratio)?;
        *normalised_targets = args.get("norm_pix_loss", *normalised_targets)?;
    }
    if !args.has("norm_pix_loss") {
        let guess = "it is taken to be false. If that is wrong, `sconce export` it and correct its config.json";
        notes.push(args.describe("norm_pix_loss", guess));
    }
    Ok(architecture)
}

/// For a checkpoint beside a `config.json`, which wins.
pub(super) fn note_overruled(file: &WeightFile, task: &Task, notes: &mut Vec<String>) -> Result<()> {
    let Task::Mae { mask_ratio, normalised_targets, .. } = *task else { return Ok(()) };
    let args = arguments(file)?;
    for (key, used) in [("mask_ratio", json!(mask_ratio)), ("norm_pix_loss", json!(normalised_targets))] {
        if args.optional::<Value>(key)?.is_some_and(|stated| stated != used) {
            notes.push(args.describe(key, format!("config.json makes it {used}")));
        }
    }
    Ok(())
}
