//! transformers' `config.json` and `preprocessor_config.json`, both ways.

use sconce_runtime::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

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

/// A JSON file whose missing keys have transformers' defaults.
pub(super) struct Settings {
    values: Value,
    place: String,
}

impl Settings {
    pub(super) fn config(source: &ModelSource) -> Result<Self> {
        let mut settings = Self { values: source.json("config.json")?, place: format!("{source}/config.json") };
        // The text tower is not read.
        if settings.values["model_type"] == "siglip" {
            let tower = settings.get("vision_config", serde_json::Map::new())?;
            settings.values = merge(tower.into(), json!({ "model_type": "siglip_vision_model" }));
        }
        let is_siglip = settings.values["model_type"] == "siglip_vision_model";
        settings.only("hidden_act", json!(if is_siglip { "gelu_pytorch_tanh" } else { "gelu" }))?;
        settings.only("qkv_bias", json!(true))?;
        settings.only("use_swiglu_ffn", json!(false))?;
        settings.only("num_channels", json!(3))?;
        Ok(settings)
    }

    fn preprocessor(source: &ModelSource) -> Result<Self> {
        let values = source.optional_json("preprocessor_config.json")?.unwrap_or_default();
        Ok(Self { values, place: format!("{source}/preprocessor_config.json") })
    }

    fn get<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        match &self.values[key] {
            Value::Null => Ok(default),
            value => T::deserialize(value).map_err(|cause| Error::input(format!("{}: `{key}`: {cause}", self.place))),
        }
    }

    fn only(&self, key: &str, supported: Value) -> Result<()> {
        match &self.values[key] {
            value
                if value.is_null()
                    || *value == supported
                    || value.as_f64().is_some_and(|value| Some(value) == supported.as_f64()) =>
            {
                Ok(())
            }
            value => {
                Err(Error::input(format!("{}: `{key}` is {value}, and only {supported} is implemented", self.place)))
            }
        }
    }

    pub(super) fn decoder(&self) -> Result<Stack> {
        self.only("hidden_dropout_prob", json!(0))?;
        self.only("attention_probs_dropout_prob", json!(0))?;
        Ok(Stack {
            width: self.get("decoder_hidden_size", 512)?,
            layers: self.get("decoder_num_hidden_layers", 8)?,
            heads: self.get("decoder_num_attention_heads", 16)?,
            mlp: self.get("decoder_intermediate_size", 2048)?,
            epsilon: self.get("layer_norm_eps", 1e-12)?,
        })
    }
}

/// The mean and deviation that a model's inputs are normalised with. They are `encoder`'s unless it says otherwise.
pub(super) fn read_statistics(source: &ModelSource, encoder: EncoderConfig) -> Result<EncoderConfig> {
    let preprocessor = Settings::preprocessor(source)?;
    if !preprocessor.get("do_normalize", true)? {
        return Ok(EncoderConfig { mean: [0.0; 3], std: [1.0; 3], ..encoder });
    }
    Ok(EncoderConfig {
        mean: preprocessor.get("image_mean", encoder.mean)?,
        std: preprocessor.get("image_std", encoder.std)?,
        ..encoder
    })
}

pub(super) fn read_encoder(source: &ModelSource) -> Result<EncoderConfig> {
    let config = Settings::config(source)?;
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
        patch: config.get("patch_size", if family == Family::Dinov2 { 14 } else { 16 })?,
        size: config.get("image_size", 224)?,
        registers: if family == Family::Dinov2WithRegisters { config.get("num_register_tokens", 4)? } else { 0 },
        ..EncoderConfig::mae(stack)
    };
    if family == Family::Siglip {
        (encoder.mean, encoder.std) = ([0.5; 3], [0.5; 3]);
    }
    read_statistics(source, encoder)
}

pub(super) fn read_mae(source: &ModelSource) -> Result<Architecture> {
    let (encoder, config) = (read_encoder(source)?, Settings::config(source)?);
    if encoder.family != Family::Mae {
        return Err(Error::input(format!("{source}: {ENCODER_ONLY}")));
    }
    let task = Task::Mae {
        mask_ratio: config.get("mask_ratio", 0.75)?,
        normalised_targets: config.get("norm_pix_loss", false)?,
        resample: Settings::preprocessor(source)?.get("resample", 2)?,
    };
    Ok(Architecture { encoder, decoder: config.decoder()?, task })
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

pub(super) fn preprocessor_config(encoder: &EncoderConfig, size: usize, resample: u32) -> Value {
    // Through text, so that 0.485 is not written as 0.48500001430511475.
    let [mean, std] = [encoder.mean, encoder.std]
        .map(|values| values.map(|value| value.to_string().parse::<f64>().unwrap_or(value.into())));
    json!({
        "image_processor_type": "ViTImageProcessor", "do_resize": true, "size": { "height": size, "width": size },
        "resample": resample, "do_normalize": true, "image_mean": mean, "image_std": std,
    })
}
