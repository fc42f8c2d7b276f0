//! Quantised files, mixtures and adapters. Each must give the tokens of transformers or PEFT, or name its fault.

use std::fs;

use sconce::candle::{DType, Device, Tensor};
use sconce::runtime::weights::{WeightFile, write_safetensors};
use serde_json::{Value, json};

use crate::harness::{Sandbox, assert_close, fixture, number, test_device};

const PARTS: [&str; 2] = ["mixed-00001-of-00002.gguf", "mixed-00002-of-00002.gguf"];
const GREEDY: &str = "--raw --prompts prompts.jsonl --temperature 0 --max-tokens 12";

fn read(name: &str) -> Vec<u8> {
    fs::read(fixture(name)).unwrap()
}

fn read_json(name: &str) -> Value {
    serde_json::from_slice(&read(name)).unwrap()
}

fn tensors(name: &str) -> Vec<(String, Tensor)> {
    let file = WeightFile::open(fixture(name)).unwrap();
    file.tensors().iter().map(|info| (info.name.clone(), file.load(&info.name, &Device::Cpu).unwrap())).collect()
}

/// Writes the prompts of `name`, and returns what is expected of them.
fn prompts(sandbox: &Sandbox, name: &str) -> Vec<Value> {
    let cases = read_json("qwen3-formats/expected.json")[name].as_array().unwrap().clone();
    let lines: Vec<String> = cases.iter().map(|case| json!({"prompt": case["prompt"]}).to_string()).collect();
    sandbox.write("prompts.jsonl", lines.join("\n"));
    cases
}

/// Requires the tokens that are expected of `name` in f32, and returns the fallbacks.
#[track_caller]
fn assert_generates(sandbox: &Sandbox, arguments: &str, name: &str) -> Value {
    let cases = prompts(sandbox, name);
    let mut result = sandbox.json(&format!("generate {arguments} {GREEDY} --dtype f32"));
    assert_eq!(result["outputs"].as_array().unwrap().len(), cases.len());
    for (output, case) in result["outputs"].as_array().unwrap().iter().zip(cases) {
        assert_eq!(output["tokens"], case["tokens"], "{arguments}");
        for (got, expected) in output["logprobs"].as_array().unwrap().iter().zip(case["logprobs"].as_array().unwrap()) {
            assert_close(number(got), number(expected), 2e-3);
        }
    }
    result["runtime"]["fallbacks"].take()
}

/// Writes the `tied` model to the folder `method`, with its blocks' linear layers quantised that way and then edited.
fn write_quantised(sandbox: &Sandbox, method: &str, edit: impl Fn(&str, Tensor) -> Option<Tensor>) {
    for file in ["tokenizer.json", "tokenizer_config.json", "generation_config.json"] {
        sandbox.write(&format!("{method}/{file}"), read(&format!("qwen3/tied/{file}")));
    }
    let mut config = read_json("qwen3/tied/config.json");
    config["quantization_config"] = match method {
        "fp8" => json!({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}),
        _ => json!({"quant_method": method, "bits": 4, "group_size": 32}),
    };
    sandbox.write(&format!("{method}/config.json"), config.to_string());
    let kept = tensors("qwen3/tied").into_iter().filter(|(name, _)| !name.ends_with("_proj.weight"));
    let all = kept.chain(tensors(&format!("qwen3-formats/{method}.safetensors")));
    let edited: Vec<_> = all.filter_map(|(name, tensor)| Some((name.clone(), edit(&name, tensor)?))).collect();
    write_safetensors(sandbox.path(method).join("model.safetensors"), &edited, &[]).unwrap();
}

#[test]
fn a_split_gguf_of_nine_types_runs_by_any_name_and_is_inspected() {
    let sandbox = Sandbox::new();
    for part in PARTS {
        sandbox.write(&format!("folder/{part}"), read(&format!("qwen3-formats/{part}")));
    }
    for name in ["folder", &format!("folder/{}", PARTS[1])] {
        assert_generates(&sandbox, &format!("{name} --strict"), "mixed");
    }
    let listing = sandbox.json("inspect folder");
    let down = listing["tensors"].as_array().unwrap().iter().find(|tensor| tensor["name"] == "blk.0.ffn_down.weight");
    assert_eq!([&down.unwrap()["dtype"], &down.unwrap()["shape"]], [&json!("Q5_K"), &json!([256, 256])]);
    assert_eq!(listing["tensors"].as_array().unwrap().len(), 14);
    assert_eq!(listing["metadata"]["tokenizer.ggml.tokens"], json!({"length": 320}));

    sandbox.write("folder/moe-Q4_0.gguf", read("qwen3-formats/moe.gguf"));
    sandbox.says("generate folder --prompt a", 2, &["2 GGUF models", PARTS[0], "moe-Q4_0.gguf"]);
    assert_generates(&sandbox, "folder:q4_0 --strict", "moe");
    let first = format!("generate folder/{} --prompt a", PARTS[0]);
    sandbox.write(&format!("folder/{}", PARTS[1]), read(&format!("qwen3-formats/{}", PARTS[0])));
    sandbox.says(&first, 2, &[PARTS[1], "not part 2 of 2"]);
    fs::remove_file(sandbox.path("folder").join(PARTS[1])).unwrap();
    sandbox.says(&first, 2, &[PARTS[1], "all its 2 parts"]);
}

#[test]
fn fp8_awq_and_gptq_folders_run_and_damaged_ones_are_refused() {
    let sandbox = Sandbox::new();
    for method in ["fp8", "awq", "gptq"] {
        write_quantised(&sandbox, method, |_, tensor| Some(tensor));
        assert_generates(&sandbox, &format!("{method} --strict"), method);
    }
    sandbox.says("generate awq --raw --prompt a --quant nf4", 2, &["int4-g32 already"]);

    let filled = |tensor: &Tensor, byte: u8| {
        let bytes = vec![byte; tensor.elem_count() * tensor.dtype().size_in_bytes()];
        Tensor::from_raw_buffer(&bytes, tensor.dtype(), tensor.dims(), &Device::Cpu).ok()
    };
    for (method, damaged, byte, cause) in [
        ("fp8", "1.mlp.up_proj.weight", Some(0x7f), "NaN"),
        ("fp8", "1.mlp.up_proj.weight_scale_inv", None, "no tensor"),
        ("awq", "0.self_attn.k_proj.qzeros", None, "no tensor"),
        ("gptq", "0.mlp.down_proj.g_idx", Some(1), "names group"),
        ("gptq", "0.mlp.down_proj.bias", Some(0x3c), "no place"),
    ] {
        write_quantised(
            &sandbox,
            method,
            |name, tensor| if name.ends_with(damaged) { filled(&tensor, byte?) } else { Some(tensor) },
        );
        sandbox.says(&format!("generate {method} --raw --prompt a"), 2, &[damaged, cause]);
    }
}

#[test]
fn an_adapter_equals_peft_on_any_base() {
    let sandbox = Sandbox::new();
    write_quantised(&sandbox, "awq", |_, tensor| Some(tensor));
    assert_generates(&sandbox, "@qwen3/tied --adapter @qwen3-formats/lora --strict", "lora");
    assert_generates(&sandbox, "awq --adapter @qwen3-formats/lora --strict", "lora on awq");
    assert_generates(&sandbox, "@qwen3/llama_q8_0.gguf --adapter @qwen3-formats/lora-llama --strict", "lora-llama");
}

#[test]
fn an_adapter_that_cannot_be_honoured_is_refused_by_name() {
    let sandbox = Sandbox::new();
    let line = "generate @qwen3/tied --prompt a --adapter lora";
    let mut stored = tensors("qwen3-formats/lora/adapter_model.safetensors");
    sandbox.write("lora/adapter_model.safetensors", read("qwen3-formats/lora/adapter_model.safetensors"));
    for (key, value, named) in [
        ("use_dora", json!(true), "use_dora"),
        ("peft_type", json!("IA3"), "IA3"),
        ("init_lora_weights", json!("pissa"), "pissa"),
        ("alpha_pattern", json!({".*proj": 4}), ".*proj"),
        ("r", json!(5), "lora_A"),
    ] {
        let mut config = read_json("qwen3-formats/lora/adapter_config.json");
        config[key] = value;
        sandbox.write("lora/adapter_config.json", config.to_string());
        sandbox.says(line, 2, &[named]);
    }
    sandbox.write("lora/adapter_config.json", read("qwen3-formats/lora/adapter_config.json"));
    let extra = "base_model.model.model.embed_tokens.lora_embedding_A";
    stored.push((extra.into(), Tensor::ones((4, 320), DType::F32, &Device::Cpu).unwrap()));
    write_safetensors(sandbox.path("lora/adapter_model.safetensors"), &stored, &[]).unwrap();
    sandbox.says(line, 2, &[extra]);
}

#[test]
fn faulty_grouped_experts_step_down_to_one_at_a_time() {
    let sandbox = Sandbox::new();
    let cases = prompts(&sandbox, "moe");
    for projection in ["gate_up_proj", "down_proj"] {
        // The probe finds the first, and the checksum the second.
        for fault in ["kind=wrong", "kind=wrong,after=20", "kind=nan,after=20"] {
            let site = format!("model.layers.0.mlp.experts.{projection}");
            let result = sandbox.json(&format!(
                "generate @qwen3-formats/moe.gguf {GREEDY} --dtype f16 --inject-fault dtype=f16,site={site},{fault}"
            ));
            let fallbacks = result["runtime"]["fallbacks"].as_array().unwrap();
            let stepped_down = |fallback: &Value| fallback["site"] == site && fallback["to"] == "one expert at a time";
            assert!(fallbacks.iter().any(stepped_down), "{fault} on {}: {fallbacks:?}", test_device());
            for (output, case) in result["outputs"].as_array().unwrap().iter().zip(&cases) {
                assert_eq!(output["tokens"], case["tokens"], "{fault}");
            }
        }
    }
}
