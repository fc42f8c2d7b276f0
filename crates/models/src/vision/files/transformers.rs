//! transformers' `config.json`, both ways. A key that is left out has transformers' default.

use sconce_runtime::{Error, Result};
use serde_json::{Value, json};

use super::preprocessor::Preprocessor;
use super::settings::Settings;
use super::source::EncoderOnly;
use crate::source::ModelSource;
use crate::vision::family::InTransformers;
use crate::vision::{Activation, Architecture, EncoderConfig, Family, Stack, Task};

const DROPOUTS: [&str; 2] = ["hidden_dropout_prob", "attention_probs_dropout_prob"];

fn model_types(family: Family) -> impl Iterator<Item = &'static str> {
    let stored = &family.spec().transformers;
    [stored.model_type].into_iter().chain(stored.tower_type)
}

fn family_of(model_type: &str) -> Option<Family> {
    Family::ALL.into_iter().find(|family| model_types(*family).any(|known| known == model_type))
}

/// A model's `config.json`, once it is known to ask for no layer that is not implemented.
fn open_config(source: &ModelSource) -> Result<Settings> {
    let mut config = Settings::new(source.json("config.json")?, format!("{source}/config.json"))?;
    let model_type = config.get("model_type", String::new())?;
    let spec = family_of(&model_type).map(Family::spec);
    // A text tower is not read.
    if let Some(tower_type) = spec.and_then(|spec| spec.transformers.tower_type)
        && model_type != tower_type
    {
        let tower = config.get("vision_config", serde_json::Map::new())?;
        config = Settings::new(merge(tower.into(), json!({ "model_type": tower_type })), config.place)?;
    }
    config.only("qkv_bias", json!(true))?;
    Ok(config)
}

fn read_activation(config: &Settings, stored: &InTransformers) -> Result<Activation> {
    match stored.gated {
        Some([key, hidden_act]) if config.get(key, false)? => {
            let stated = config.get("hidden_act", stored.activations[0].0.to_owned())?;
            if stated != hidden_act {
                return Err(config.refuse("hidden_act", format!("with `{key}` only \"{hidden_act}\" is implemented")));
            }
            return Ok(Activation::Swiglu);
        }
        Some(_) => {}
        None => config.only("use_swiglu_ffn", json!(false))?,
    }
    let name = config.get("hidden_act", stored.activations[0].0.to_owned())?;
    stored.activations.iter().find(|(known, _)| *known == name).map(|(_, activation)| *activation).ok_or_else(|| {
        let known: Vec<String> = stored.activations.iter().map(|(known, _)| format!("{known:?}")).collect();
        config.refuse("hidden_act", format!("only {} is implemented", known.join(" or ")))
    })
}

/// The width of DINOv2's MLP. A SwiGLU has three matrices for two, so it is narrower.
fn mlp_of_ratio(width: usize, ratio: f64, activation: Activation) -> usize {
    let plain = (width as f64 * ratio) as usize;
    if activation == Activation::Swiglu { (plain.saturating_mul(2) / 3).next_multiple_of(8) } else { plain }
}

/// A decoder that draws so many `channels`.
pub(super) fn read_decoder(source: &ModelSource, channels: usize) -> Result<Stack> {
    let config = open_config(source)?;
    config.only("model_type", json!("vit_mae"))?;
    read_activation(&config, &Family::Mae.spec().transformers)?;
    if config.get("num_channels", channels)? != channels {
        return Err(config.refuse("num_channels", format!("the encoder takes {channels}")));
    }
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
    let Some(family) = family_of(&model_type) else {
        let known = Family::ALL.into_iter().flat_map(model_types).collect::<Vec<_>>().join(", ");
        return Err(Error::input(format!(
            "{}: `model_type` is \"{model_type}\", and an image model must be one of {known}",
            config.place
        )));
    };
    let stored = &family.spec().transformers;
    let activation = read_activation(&config, stored)?;
    let [width, heads, mlp] = stored.sizes;
    let width = config.get("hidden_size", width)?;
    let mut encoder = EncoderConfig::mae(Stack {
        width,
        layers: config.get("num_hidden_layers", 12)?,
        heads: config.get("num_attention_heads", heads)?,
        mlp: if stored.mlp_as_ratio {
            mlp_of_ratio(width, config.get("mlp_ratio", 4.0)?, activation)
        } else {
            config.get("intermediate_size", mlp)?
        },
        epsilon: config.get("layer_norm_eps", stored.epsilon)?,
    });
    encoder.family = family;
    encoder.patch = config.side("patch_size", stored.patch)?;
    encoder.size = config.side("image_size", 224)?;
    encoder.registers = stored.registers.map_or(Ok(0), |default| config.get("num_register_tokens", default))?;
    encoder.rope_theta = stored.rope_theta.map(|default| config.get("rope_theta", default)).transpose()?;
    encoder.activation = (activation != encoder.activation()).then_some(activation);
    for bias in stored.biases {
        if !config.get(bias.key, bias.default)? {
            encoder.absent_biases.push(bias.key.into());
        }
    }
    [encoder.mean, encoder.std] = stored.statistics;
    let channels = config.get("num_channels", 3)?;
    encoder.set_channels(channels).map_err(|error| error.within(format!("{}: `num_channels`", config.place)))?;
    let preprocessor = Preprocessor::open(source, family)?;
    if let Some(preprocessor) = &preprocessor {
        preprocessor.set_statistics(&mut encoder)?;
    }
    Ok((encoder, preprocessor))
}

pub(super) fn read_mae(source: &ModelSource, notes: &mut Vec<String>) -> Result<Architecture> {
    let (encoder, preprocessor) = read_encoder(source)?;
    if !encoder.family.spec().masks_patches {
        return Err(Error::input(format!("{source}: {EncoderOnly}")).with_source(EncoderOnly));
    }
    let config = open_config(source)?;
    let decoder = read_decoder(source, encoder.channels())?;
    let mut architecture = Architecture::mae(encoder, decoder);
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
    let stored = &encoder.family.spec().transformers;
    let Stack { width, layers, heads, mlp, epsilon } = encoder.stack;
    let mut config = json!({
        "architectures": [stored.class], "model_type": stored.model_type, "hidden_size": width, "num_hidden_layers": layers,
        "num_attention_heads": heads, "layer_norm_eps": epsilon, "patch_size": encoder.patch, "image_size": encoder.size,
    });
    let activation = encoder.activation();
    if !stored.mlp_as_ratio {
        config["intermediate_size"] = json!(mlp);
    } else if let Some(ratio) = (1..=16).find(|ratio| mlp_of_ratio(width, f64::from(*ratio), activation) == mlp) {
        config["mlp_ratio"] = json!(ratio);
    } else {
        let plain = if activation == Activation::Swiglu { mlp * 3 / 2 } else { mlp };
        // The product is rounded down.
        config["mlp_ratio"] = json!((plain as f64 + 0.5) / width as f64);
    }
    if let Some([key, hidden_act]) = stored.gated.filter(|_| activation == Activation::Swiglu) {
        config = merge(config, json!({ key: true, "hidden_act": hidden_act }));
    } else if let Some((name, _)) = stored.activations[1..].iter().find(|(_, known)| *known == activation) {
        config["hidden_act"] = json!(name);
    }
    for bias in stored.biases {
        config[bias.key] = json!(!encoder.absent_biases.iter().any(|key| key == bias.key));
    }
    if let Some(theta) = encoder.rope_theta {
        config["rope_theta"] = json!(theta);
    }
    if encoder.channels() != 3 {
        config["num_channels"] = json!(encoder.channels());
    }
    if stored.registers.is_some() {
        config["num_register_tokens"] = json!(encoder.registers);
    }
    let Some(tower_type) = stored.tower_type else { return config };
    // RAE's code builds both towers and drops the text, so that one is described as next to nothing.
    json!({
        "architectures": [stored.class], "model_type": stored.model_type,
        "text_config": { "hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 0 },
        "vision_config": merge(config, json!({ "architectures": null, "model_type": tower_type, "vision_use_head": false })),
    })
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
