//! transformers' `config.json`, both ways. A key that is left out has transformers' default.

use sconce_runtime::{Error, Result};
use serde_json::{Value, json};

use super::preprocessor::Preprocessor;
use super::settings::Settings;
use super::source::ENCODER_ONLY;
use crate::source::ModelSource;
use crate::vision::{Architecture, EncoderConfig, Family, Stack, Task};

const FAMILIES: [(Family, &str, &str); 5] = [
    (Family::Mae, "vit_mae", "ViTMAEForPreTraining"),
    (Family::Dinov2, "dinov2", "Dinov2Model"),
    (Family::Dinov2WithRegisters, "dinov2_with_registers", "Dinov2WithRegistersModel"),
    (Family::Siglip, "siglip", "SiglipModel"),
    (Family::Siglip, "siglip_vision_model", "SiglipVisionModel"),
];
const DROPOUTS: [&str; 2] = ["hidden_dropout_prob", "attention_probs_dropout_prob"];

/// A model's `config.json`, once it is known to ask for no layer that is not implemented.
fn open_config(source: &ModelSource) -> Result<Settings> {
    let mut config = Settings::new(source.json("config.json")?, format!("{source}/config.json"))?;
    // The text tower is not read.
    if config.get("model_type", String::new())? == "siglip" {
        let tower = config.get("vision_config", serde_json::Map::new())?;
        config = Settings::new(merge(tower.into(), json!({ "model_type": "siglip_vision_model" })), config.place)?;
    }
    let is_siglip = config.get("model_type", String::new())? == "siglip_vision_model";
    config.only("hidden_act", json!(if is_siglip { "gelu_pytorch_tanh" } else { "gelu" }))?;
    config.only("qkv_bias", json!(true))?;
    config.only("use_swiglu_ffn", json!(false))?;
    config.only("num_channels", json!(3))?;
    Ok(config)
}

pub(super) fn read_decoder(source: &ModelSource) -> Result<Stack> {
    let config = open_config(source)?;
    config.only("model_type", json!("vit_mae"))?;
    DROPOUTS.iter().try_for_each(|key| config.only(key, json!(0)))?;
    Ok(Stack {
        width: config.get("decoder_hidden_size", 512)?,
        layers: config.get("decoder_num_hidden_layers", 8)?,
        heads: config.get("decoder_num_attention_heads", 16)?,
        mlp: config.get("decoder_intermediate_size", 2048)?,
        epsilon: config.get("layer_norm_eps", 1e-12)?,
    })
}

/// For an encoder that may be trained further.
pub(super) fn note_dropout(source: &ModelSource, notes: &mut Vec<String>) -> Result<()> {
    let config = open_config(source)?;
    for key in DROPOUTS {
        if config.get(key, 0.0)? != 0.0 {
            notes.push(config.describe(key, "Sconce trains without dropout"));
        }
    }
    Ok(())
}

/// The encoder, with the statistics of its preprocessor, and that preprocessor.
pub(super) fn read_encoder(source: &ModelSource) -> Result<(EncoderConfig, Option<Preprocessor>)> {
    let config = open_config(source)?;
    let model_type = config.get("model_type", String::new())?;
    let Some(&(family, ..)) = FAMILIES.iter().find(|(_, name, _)| *name == model_type) else {
        let known = FAMILIES.map(|(_, name, _)| name).join(", ");
        return Err(Error::input(format!(
            "{}: `model_type` is \"{model_type}\", and an image model must be one of {known}",
            config.place
        )));
    };
    let (is_mae, width) = (family == Family::Mae, config.get("hidden_size", 768)?);
    let stack = Stack {
        width,
        layers: config.get("num_hidden_layers", 12)?,
        heads: config.get("num_attention_heads", 12)?,
        mlp: if !family.is_dinov2() {
            config.get("intermediate_size", 3072)?
        } else {
            (width as f64 * config.get("mlp_ratio", 4.0)?) as usize
        },
        epsilon: config.get("layer_norm_eps", if is_mae { 1e-12 } else { 1e-6 })?,
    };
    let mut encoder = EncoderConfig {
        family,
        patch: config.side("patch_size", if family == Family::Dinov2 { 14 } else { 16 })?,
        size: config.side("image_size", 224)?,
        registers: if family == Family::Dinov2WithRegisters { config.get("num_register_tokens", 4)? } else { 0 },
        ..EncoderConfig::mae(stack)
    };
    if family == Family::Siglip {
        (encoder.mean, encoder.std) = ([0.5; 3], [0.5; 3]);
    }
    let preprocessor = Preprocessor::open(source, family)?;
    if let Some(preprocessor) = &preprocessor {
        preprocessor.set_statistics(&mut encoder)?;
    }
    Ok((encoder, preprocessor))
}

pub(super) fn read_mae(source: &ModelSource, notes: &mut Vec<String>) -> Result<Architecture> {
    let (encoder, preprocessor) = read_encoder(source)?;
    if encoder.family != Family::Mae {
        return Err(Error::input(format!("{source}: {ENCODER_ONLY}")));
    }
    let config = open_config(source)?;
    let mut architecture = Architecture::mae(encoder, read_decoder(source)?);
    if let Task::Mae { mask_ratio, normalised_targets, .. } = &mut architecture.task {
        *mask_ratio = config.get("mask_ratio", *mask_ratio)?;
        *normalised_targets = config.get("norm_pix_loss", *normalised_targets)?;
    }
    if let Some(preprocessor) = preprocessor {
        preprocessor.set_framing(&mut architecture, notes)?;
    }
    Ok(architecture)
}

fn merge(mut first: Value, second: Value) -> Value {
    if let (Value::Object(first), Value::Object(second)) = (&mut first, second) {
        first.extend(second);
    }
    first
}

pub(super) fn encoder_config(encoder: &EncoderConfig) -> Value {
    let (_, model_type, class) =
        FAMILIES.into_iter().find(|(family, ..)| *family == encoder.family).unwrap_or(FAMILIES[0]);
    let Stack { width, layers, heads, mlp, epsilon } = encoder.stack;
    let common = json!({
        "architectures": [class], "model_type": model_type, "hidden_size": width, "num_hidden_layers": layers,
        "num_attention_heads": heads, "layer_norm_eps": epsilon, "patch_size": encoder.patch, "image_size": encoder.size,
    });
    let ratio = if mlp.is_multiple_of(width) { json!(mlp / width) } else { json!((mlp as f64 + 0.5) / width as f64) };
    match encoder.family {
        Family::Mae => merge(common, json!({ "intermediate_size": mlp })),
        Family::Dinov2 => merge(common, json!({ "mlp_ratio": ratio })),
        Family::Dinov2WithRegisters => {
            merge(common, json!({ "mlp_ratio": ratio, "num_register_tokens": encoder.registers }))
        }
        // RAE's code builds both towers and drops the text, so that one is described as next to nothing.
        Family::Siglip => json!({
            "architectures": [class], "model_type": model_type,
            "text_config": { "hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 0 },
            "vision_config": merge(common, json!({
                "architectures": null, "model_type": "siglip_vision_model", "intermediate_size": mlp, "vision_use_head": false,
            })),
        }),
    }
}

pub(super) fn decoder_config(decoder: Stack) -> Value {
    json!({
        "model_type": "vit_mae", "decoder_hidden_size": decoder.width, "decoder_num_hidden_layers": decoder.layers,
        "decoder_num_attention_heads": decoder.heads, "decoder_intermediate_size": decoder.mlp, "layer_norm_eps": decoder.epsilon,
    })
}

pub(super) fn mae_config(architecture: &Architecture, mask_ratio: f64, normalised_targets: bool) -> Value {
    let config = merge(decoder_config(architecture.decoder), encoder_config(&architecture.encoder));
    merge(config, json!({ "mask_ratio": mask_ratio, "norm_pix_loss": normalised_targets }))
}
