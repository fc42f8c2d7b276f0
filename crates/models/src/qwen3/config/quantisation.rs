//! The `quantization_config` of a `config.json`. Each layer's own tensors say whether it is quantised.

use sconce_runtime::{Error, Result};
use serde_json::{Value, json};

use super::json::optional;
use super::unsupported;

/// The columns that share a factor in our kernels for FP8. Wider blocks repeat theirs.
pub(in crate::qwen3) const FP8_COLUMNS: usize = 128;

/// What quantised a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::qwen3) enum Method {
    Bitsandbytes,
    /// With the rows and columns of a block.
    Fp8([usize; 2]),
    ZeroPoint(Packing),
}

/// How codes and zero points are packed into words.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::qwen3) enum Packing {
    Awq,
    Gptq { zeros_less_one: bool },
}

impl Method {
    pub(super) fn of(config: &Value) -> Result<Option<Self>> {
        const SUPPORTED: &str = "unquantised, FP8, AWQ, GPTQ, bitsandbytes or GGUF weights";
        let settings = &config["quantization_config"];
        // Early bitsandbytes checkpoints name no method, and MLX's never do.
        let is_early = settings["load_in_4bit"] == true || settings["load_in_8bit"] == true;
        let method = match settings.get("quant_method") {
            None if settings.is_null() => return Ok(None),
            None if is_early => Ok(Self::Bitsandbytes),
            None => return Err(unsupported("quantization_config", settings, SUPPORTED)),
            Some(method) => match method.as_str() {
                Some("bitsandbytes") => Ok(Self::Bitsandbytes),
                Some("fp8") => fp8(settings),
                Some("awq") => awq(settings),
                Some("gptq") => gptq(settings),
                _ => Err(unsupported("quant_method", method, SUPPORTED)),
            },
        };
        method.map(Some).map_err(|error| error.within("quantization_config"))
    }
}

/// Fails if `key` is set to none of the `supported` values. Makers spell them in either case.
fn require(settings: &Value, key: &str, supported: &[Value]) -> Result<()> {
    let stated = settings[key].as_str().map_or_else(|| settings[key].clone(), |text| json!(text.to_lowercase()));
    if stated.is_null() || supported.contains(&stated) {
        return Ok(());
    }
    let supported: Vec<String> = supported.iter().map(Value::to_string).collect();
    Err(unsupported(key, &settings[key], format!("{key} = {}", supported.join(" or "))))
}

fn fp8(settings: &Value) -> Result<Method> {
    require(settings, "fmt", &[json!("e4m3")])?;
    require(settings, "activation_scheme", &[json!("dynamic")])?;
    match optional::<[usize; 2]>(settings, "weight_block_size")? {
        Some(block) if !block.contains(&0) && block[1].is_multiple_of(FP8_COLUMNS) => Ok(Method::Fp8(block)),
        Some(_) => Err(unsupported("weight_block_size", &settings["weight_block_size"], "blocks of [128, 128]")),
        None => {
            Err(Error::input("FP8 without a weight_block_size is not supported").advise("Use a model in block FP8"))
        }
    }
}

fn awq(settings: &Value) -> Result<Method> {
    require(settings, "bits", &[json!(4)])?;
    require(settings, "zero_point", &[json!(true)])?;
    for key in ["version", "format", "checkpoint_format"] {
        require(settings, key, &[json!("gemm")])?;
    }
    if settings["backend"] == "llm-awq" {
        return Err(unsupported("backend", &settings["backend"], "AutoAWQ's layout"));
    }
    Ok(Method::ZeroPoint(Packing::Awq))
}

fn gptq(settings: &Value) -> Result<Method> {
    require(settings, "bits", &[json!(4), json!(8)])?;
    require(settings, "is_marlin_format", &[json!(false)])?;
    // Either changes what the model computes around the layers.
    for key in ["rotation", "adapter"] {
        require(settings, key, &[Value::Null])?;
    }
    let keys = ["checkpoint_format", "format"];
    for key in keys {
        require(settings, key, &[json!("gptq"), json!("gptq_v2")])?;
    }
    let layout = keys.iter().find_map(|key| settings[key].as_str());
    let zeros_less_one = layout.is_none_or(|layout| layout.eq_ignore_ascii_case("gptq"));
    Ok(Method::ZeroPoint(Packing::Gptq { zeros_less_one }))
}
