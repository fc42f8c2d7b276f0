use std::path::{Path, PathBuf};

use candle_core::quantized::{GgmlDType, QTensor, gguf_file};
use candle_core::{DType, Device, Tensor};
use sconce_runtime::ErrorKind;
use sconce_runtime::gguf::Gguf;
use serde_json::{Value, json};

use super::*;
use crate::source::{Hub, ModelSource};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

fn read(path: PathBuf) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn saved(model: &str) -> Qwen3Config {
    let source = ModelSource::resolve(fixture("qwen3").join(model).to_str().unwrap(), &Hub::from_env()).unwrap();
    Qwen3Config::from_source(&source).unwrap()
}

/// A config in the style of transformers 4, with `changes`.
fn edited(changes: &Value) -> Result<Qwen3Config> {
    let mut config = json!({
        "model_type": "qwen3", "vocab_size": 320, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4,
        "num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 1000000, "rope_scaling": null,
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Qwen3Config::from_json(&config)
}

/// The fixture `bf16.gguf`'s metadata with `changes`, and one tensor besides the embeddings.
fn edited_gguf(changes: &[(&str, gguf_file::Value)], tensor: &str) -> Result<Qwen3Config> {
    let mut metadata =
        gguf_file::Content::read(&mut std::fs::File::open(fixture("qwen3/bf16.gguf")).unwrap())?.metadata;
    metadata.extend(changes.iter().map(|(key, value)| (key.to_string(), value.clone())));
    let metadata: Vec<_> = metadata.iter().map(|(key, value)| (key.as_str(), value)).collect();
    let zeros = QTensor::quantize(&Tensor::zeros((8, 64), DType::F32, &Device::Cpu)?, GgmlDType::F32)?;
    let mut file = tempfile::NamedTempFile::new().unwrap();
    gguf_file::write(&mut file, &metadata, &[("token_embd.weight", &zeros), (tensor, &zeros)])?;
    Qwen3Config::from_gguf(&Gguf::open(&file)?)
}

fn assert_refused(result: Result<Qwen3Config>, name: &str) {
    let error = result.expect_err(name);
    assert!(error.kind() == ErrorKind::Input && error.to_string().contains(name), "{name}: {error}");
}

#[test]
fn transformers_5_configs_are_read() {
    let tied = saved("tied");
    assert_eq!((tied.hidden_size, tied.num_attention_heads, tied.head_dim, tied.rope.theta), (64, 4, 32, 1e6));
    assert!(tied.tie_word_embeddings && tied.qk_norm && !saved("untied").tie_word_embeddings);
    assert_eq!(saved("yarn").rope.yarn, Some(crate::qwen3::rope::Yarn::new(4.0, 128)));
    assert_eq!([0, 1].map(|layer| saved("moe").experts_in(layer).map(|moe| moe.num_experts)), [None, Some(4)]);
    for name in ["nf4", "fp4", "int8"] {
        assert_eq!(saved(name), Qwen3Config { quantised_by: Some(Method::Bitsandbytes), ..tied.clone() });
    }
}

#[test]
fn defaults_depend_on_the_model_type() -> Result<()> {
    assert_eq!(edited(&json!({}))?.head_dim, 128);
    let llama = edited(&json!({"model_type": "llama", "num_key_value_heads": null}))?;
    assert_eq!((llama.head_dim, llama.num_key_value_heads, llama.qk_norm), (16, 4, false));
    let moe = edited(&json!({"model_type": "qwen3_moe", "decoder_sparse_step": 2, "mlp_only_layers": [3]}))?;
    assert_eq!([0, 1, 2, 3].map(|layer| moe.experts_in(layer).is_some()), [false, true, false, false]);
    Ok(())
}

#[test]
fn yarn_added_by_hand_keeps_theta_and_extends_the_context() -> Result<()> {
    let config = edited(&json!({
        "rope_theta": null, "rope_parameters": {"rope_type": "default", "rope_theta": 5e6},
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
    }))?;
    assert_eq!((config.rope.theta, config.max_position_embeddings), (5e6, 131_072));
    Ok(())
}

#[test]
fn rotary_frequencies_match_transformers() -> Result<()> {
    for case in read(fixture("text/rotations.json")).as_array().unwrap() {
        let Qwen3Config { rope, head_dim, .. } = edited(&case["settings"])?;
        let expected: Vec<f32> = serde_json::from_value(case["inverse"].clone()).unwrap();
        let ours = rope.inverse_frequencies(head_dim);
        assert_eq!(ours.len(), expected.len());
        // PyTorch's vectorised power is off by one in the last bit for a few exponents.
        let ulps: Vec<u32> = ours
            .iter()
            .zip(expected)
            .map(|(a, b)| a.to_bits().abs_diff(b.to_bits()))
            .filter(|&ulps| ulps > 0)
            .collect();
        assert!(ulps.len() <= 3 && ulps.iter().all(|&ulps| ulps <= 2), "{}: {ulps:?}", case["settings"]);
        assert_eq!(rope.attention_factor(), case["factor"].as_f64().unwrap() as f32);
    }
    Ok(())
}

#[test]
fn unimplemented_and_impossible_settings_are_refused_by_name() {
    for (changes, name) in [
        (json!({"model_type": "qwen3_next"}), "qwen3_next"),
        (json!({"architectures": ["Qwen3ForSequenceClassification"]}), "SequenceClassification"),
        (json!({"attention_bias": true}), "attention_bias"),
        (json!({"mlp_bias": true}), "mlp_bias"),
        (json!({"hidden_act": "gelu"}), "gelu"),
        (json!({"use_sliding_window": true, "max_window_layers": 3}), "use_sliding_window"),
        (json!({"use_sliding_window": true, "model_type": "qwen3_moe"}), "use_sliding_window"),
        (json!({"layer_types": ["full_attention", "sliding_attention"]}), "sliding_attention"),
        (json!({"rope_scaling": {"type": "llama3"}}), "llama3"),
        (json!({"rope_scaling": "yarn"}), "rope_scaling"),
        (json!({"rope_scaling": {"type": "yarn", "factor": 0}}), "factor"),
        (json!({"rope_parameters": {"full_attention": {}}}), "rope_parameters"),
        (json!({"rope_scaling": {"factor": 4.0}}), "no rope_type"),
        (json!({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}), "per_layer_config"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"quantization_config": {"quant_method": "compressed-tensors"}}), "compressed-tensors"),
        (json!({"quantization_config": {"quant_method": "awq", "version": "GEMV"}}), "GEMV"),
        (json!({"quantization_config": {"quant_method": "gptq", "bits": 3}}), "bits = 3"),
        (json!({"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}}), "marlin"),
        (json!({"quantization_config": {"quant_method": "fp8"}}), "weight_block_size"),
        (json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [0, 128]}}), "weight_block_size"),
        (json!({"quantization_config": {"bits": 4}}), "quantization_config"),
        (json!({"rope_theta": 0}), "rope_theta"),
        (json!({"hidden_size": null}), "hidden_size"),
        (json!({"hidden_size": "64"}), "hidden_size"),
        (json!({"num_hidden_layers": u64::MAX}), "num_hidden_layers"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (json!({"num_key_value_heads": 3}), "num_key_value_heads"),
        (json!({"head_dim": 7}), "head_dim"),
        (json!({"model_type": "qwen3_moe", "num_experts_per_tok": 5}), "num_experts_per_tok"),
        (json!({"model_type": "qwen3_moe", "decoder_sparse_step": 0}), "decoder_sparse_step"),
    ] {
        assert_refused(edited(&changes), name);
    }
    assert!(edited(&json!({"use_sliding_window": true, "sliding_window": 8, "max_window_layers": 4})).is_ok());
}

#[test]
fn gguf_files_give_the_shape_of_their_tensors() -> Result<()> {
    for name in ["bf16", "q8_0", "q4_k_m", "moe_q8_0", "llama_q8_0"] {
        let gguf = Gguf::open(fixture(&format!("qwen3/{name}.gguf")))?;
        let config = Qwen3Config::from_gguf(&gguf)?;
        let stored: usize = gguf.tensors().map(|tensor| tensor.shape.iter().product::<usize>()).sum();
        assert_eq!(config.parameter_count(), stored as u64, "{name}");
        assert_eq!(config.interleaved_qk, name == "llama_q8_0");
        if name == "q8_0" {
            assert_eq!(config, Qwen3Config { rms_norm_eps: 1e-6f32.into(), ..saved("untied") });
        }
    }
    Ok(())
}

#[test]
fn gguf_settings_are_read_or_refused_by_name() -> Result<()> {
    use gguf_file::Value::{Bool, F32, String, U16, U32};
    let yarn = [("qwen3.rope.scaling.type", String("yarn".into())), ("qwen3.rope.scaling.factor", F32(4.0))];
    assert_eq!(edited_gguf(&yarn, "output.weight")?.max_position_embeddings, 4 * 8192);
    assert_refused(edited_gguf(&yarn[1..], "output.weight"), "linear");
    for change in [
        ("general.architecture", String("gemma3".into())),
        ("split.count", U16(2)),
        ("qwen3.attention.sliding_window", U32(8)),
        ("qwen3.rope.dimension_count", U32(8)),
        ("general.type", String("adapter".into())),
        ("qwen3.attention.causal", Bool(false)),
        ("qwen3.attention.scale", F32(0.5)),
        ("qwen3.final_logit_softcapping", F32(30.0)),
        ("qwen3.expert_weights_scale", F32(2.5)),
        ("qwen3.block_count", F32(2.0)),
    ] {
        assert_refused(edited_gguf(std::slice::from_ref(&change), "output.weight"), change.0);
    }
    for tensor in ["blk.0.attn_q.bias", "rope_freqs.weight"] {
        assert_refused(edited_gguf(&[], tensor), tensor);
    }
    Ok(())
}

#[test]
fn presets_have_the_published_sizes() -> Result<()> {
    let counts = read(fixture("text/parameter_counts.json"));
    for size in ["0.6B", "1.7B", "4B", "8B", "32B", "30B-A3B"] {
        assert_eq!(Qwen3Config::preset(size)?.parameter_count(), counts[format!("Qwen3-{size}")]);
    }
    // As the Hub shows them, in tenths of a billion.
    for (size, tenths) in [("14B", 148), ("235B-A22B", 2351)] {
        assert_eq!((Qwen3Config::preset(size)?.parameter_count() + 50_000_000) / 100_000_000, tenths);
    }
    assert_refused(Qwen3Config::preset("5B"), "5B");
    Ok(())
}

#[test]
#[ignore = "needs the shared data"]
fn published_configs_have_transformers_parameter_counts() -> Result<()> {
    let shared = Path::new(&std::env::var("SCONCE_SHARED").unwrap()).join("data/qwen3");
    let published = |name: &str| Qwen3Config::from_json(&read(shared.join(name).join("config.json")));
    let counts = read(fixture("text/parameter_counts.json"));
    let folders = std::fs::read_dir(&shared).unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(folders.filter(|folder| folder.join("config.json").exists()).count(), counts.as_object().unwrap().len());
    for (name, count) in counts.as_object().unwrap() {
        assert_eq!(published(name)?.parameter_count(), *count, "{name}");
    }
    for name in counts.as_object().unwrap().keys() {
        assert_eq!(json_notices(&read(shared.join(name).join("config.json")), &published(name)?), [""; 0]);
    }
    for size in ["0.6B", "1.7B", "4B", "8B", "32B", "30B-A3B"] {
        assert_eq!(Qwen3Config::preset(size)?, published(&format!("Qwen3-{size}"))?);
    }
    Ok(())
}
