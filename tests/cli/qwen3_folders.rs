//! Qwen3 folders as people save them. Each must give transformers' tokens for the clean folder, or name its fault.

use std::collections::BTreeMap;
use std::fs;

use sconce::candle::quantized::{GgmlDType, QTensor, gguf_file};
use sconce::candle::{DType, Device, Tensor};
use sconce::runtime::weights::{WeightFile, write_safetensors};
use serde_json::{Value, json};

use crate::harness::{Sandbox, assert_close, fixture};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const GENERATE: &str = "generate model --raw --prompts prompts.jsonl --temperature 0 --max-tokens 12 --dtype f32";

fn read_json(name: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture(name)).unwrap()).unwrap()
}

fn read_tensors(name: &str) -> BTreeMap<String, Tensor> {
    let file = WeightFile::open(fixture(name)).unwrap();
    file.tensors().iter().map(|info| (info.name.clone(), file.load(&info.name, &Device::Cpu).unwrap())).collect()
}

fn ones(len: usize) -> Tensor {
    Tensor::ones(len, DType::BF16, &Device::Cpu).unwrap()
}

/// A fixture model, to be edited and then run.
struct Model {
    name: &'static str,
    config: Value,
    tensors: BTreeMap<String, Tensor>,
    weights_name: &'static str,
    sandbox: Sandbox,
}

impl Model {
    fn new(name: &'static str) -> Self {
        let sandbox = Sandbox::new();
        for file in ["tokenizer.json", "tokenizer_config.json", "generation_config.json"] {
            sandbox.write(&format!("model/{file}"), fs::read(fixture(&format!("qwen3/{name}/{file}"))).unwrap());
        }
        let config = read_json(&format!("qwen3/{name}/config.json"));
        let tensors = read_tensors(&format!("qwen3/{name}"));
        Self { name, config, tensors, weights_name: "model.safetensors", sandbox }
    }

    fn renamed(mut self, rename: impl Fn(&str) -> String) -> Self {
        self.tensors = self.tensors.into_iter().map(|(name, tensor)| (rename(&name), tensor)).collect();
        self
    }

    fn with(mut self, name: &str, tensor: Tensor) -> Self {
        self.tensors.insert(name.into(), tensor);
        self
    }

    fn setting(mut self, key: &str, value: Value) -> Self {
        self.config[key] = value;
        self.config.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        self
    }

    /// Writes the folder and a prompt, and returns what transformers makes of that prompt.
    fn save(&self) -> Value {
        let tensors: Vec<_> = self.tensors.clone().into_iter().collect();
        write_safetensors(self.sandbox.path("model").join(self.weights_name), &tensors, &[]).unwrap();
        self.sandbox.write("model/config.json", self.config.to_string());
        let case = read_json("qwen3/expected.json")[self.name][1].take();
        self.sandbox.write("prompts.jsonl", json!({"prompt": case["prompt"]}).to_string());
        case
    }

    /// Requires transformers' tokens, and notes with each of `words`. Without words, there must be no note.
    #[track_caller]
    fn generates(&self, words: &[&str]) {
        let case = self.save();
        let output = self.sandbox.expect(&format!("{GENERATE} --json"), 0);
        let result: Value = serde_json::from_slice(&output.stdout).unwrap();
        let reply = &result["outputs"][0];
        assert_eq!(reply["tokens"], case["tokens"]);
        for (got, expected) in reply["logprobs"].as_array().unwrap().iter().zip(case["logprobs"].as_array().unwrap()) {
            assert_close(got.as_f64().unwrap(), expected.as_f64().unwrap(), 2e-3);
        }
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(words.iter().all(|word| stderr.contains(word)), "{stderr:?} lacks one of {words:?}");
        assert_eq!(stderr.contains("note:"), !words.is_empty(), "{stderr}");
    }

    #[track_caller]
    fn is_refused(&self, words: &[&str]) {
        self.save();
        self.sandbox.says(GENERATE, 2, words);
    }
}

#[test]
fn wrappers_and_prefixes_are_seen_through() {
    for prefix in ["_orig_mod.", "module._orig_mod.", "base_model.model.", "state_dict.model."] {
        Model::new("untied").renamed(|name| format!("{prefix}{name}")).generates(&[]);
    }
    for (from, to) in
        [("model.", ""), ("model.", "model.language_model."), (".mlp.", "._checkpoint_wrapped_module.mlp.")]
    {
        Model::new("untied").renamed(|name| name.replacen(from, to, 1)).generates(&[]);
    }
    Model::new("nf4").renamed(|name| format!("module.{name}")).generates(&[]);
}

#[test]
fn two_models_in_one_file_are_refused() {
    let mut model = Model::new("tied").renamed(|name| format!("actor.{name}"));
    model.tensors.extend(Model::new("tied").renamed(|name| format!("critic.{name}")).tensors);
    model.is_refused(&["more than one model", "actor.", "critic."]);
    Model::new("tied").with("module.model.norm.weight", ones(64)).is_refused(&["two names", "module.model.norm"]);
}

#[test]
fn a_tied_model_may_store_either_tensor_or_both() {
    Model::new("tied").renamed(|name| name.replace(EMBEDDING, HEAD)).generates(&[]);
    let model = Model::new("tied");
    let embedding = model.tensors[EMBEDDING].clone();
    model.with(HEAD, embedding).generates(&[]);
}

#[test]
fn without_the_key_the_tensors_say_whether_the_head_is_tied() {
    let without_key = |name| Model::new(name).setting("tie_word_embeddings", Value::Null);
    without_key("tied").generates(&["no tie_word_embeddings", HEAD]);
    without_key("tied").renamed(|name| name.replace(EMBEDDING, HEAD)).generates(&["no tie_word_embeddings"]);
    without_key("untied").generates(&[]);
    Model::new("tied").setting("tie_word_embeddings", json!(false)).is_refused(&[HEAD, "tie_word_embeddings"]);
}

#[test]
fn a_stored_head_that_differs_is_used_and_named() {
    Model::new("untied").setting("tie_word_embeddings", json!(true)).generates(&["tie_word_embeddings", HEAD]);
}

#[test]
fn fused_experts_give_the_tokens_of_separate_ones() {
    let fused = read_tensors("qwen3-folders/fused_experts.safetensors");
    let mut model = Model::new("moe");
    let quantised = |model: &Model| {
        model.save();
        model.sandbox.json(&format!("{GENERATE} --quant int8"))["outputs"].take()
    };
    let separate = quantised(&model);
    model.tensors.extend(fused.clone());
    model.is_refused(&["no place for", "experts.0."]);
    model.tensors.retain(|name, _| !name.contains(".experts.") || fused.contains_key(name));
    model.generates(&[]);
    assert_eq!(quantised(&model), separate);

    let down = "model.layers.1.mlp.experts.down_proj";
    model.with(down, fused[down].transpose(1, 2).unwrap().contiguous().unwrap()).is_refused(&[down, "[4, 32, 64]"]);
}

#[test]
fn an_adapter_is_refused_by_name() {
    for file in ["adapter_config.json", "adapter_model.safetensors"] {
        let model = Model::new("tied");
        model.sandbox.write(&format!("model/{file}"), "{}");
        model.is_refused(&["LoRA", file, "merge_and_unload"]);
        fs::remove_file(model.sandbox.path("model/config.json")).unwrap();
        model.sandbox.says(GENERATE, 2, &["LoRA", file]);
    }
    let lora = "model.layers.0.self_attn.q_proj.lora_A.default.weight";
    Model::new("tied").with(lora, ones(64)).is_refused(&["LoRA", lora]);
}

#[test]
fn a_tensor_that_would_change_the_result_is_refused() {
    for name in ["model.layers.1.self_attn.k_proj.bias", "model.layers.0.mlp.up_proj.weight_scale", "lm_head.bias"] {
        Model::new("tied").with(name, ones(64)).is_refused(&[name]);
    }
    Model::new("tied").setting("model_type", json!("llama")).is_refused(&["q_norm"]);
}

#[test]
fn tensors_and_settings_that_are_not_used_are_named() {
    Model::new("tied")
        .with("v_head.summary.weight", ones(64))
        .with("model.layers.2.input_layernorm.weight", ones(64))
        .setting("final_logit_softcapping", json!(30.0))
        .setting("auto_map", json!({"AutoModelForCausalLM": "modeling.Custom"}))
        .setting("rope_theta", json!(5e6))
        .generates(&["v_head", "num_hidden_layers", "final_logit_softcapping", "auto_map", "5000000"]);
    Model::new("tied").with("model.layers.0.self_attn.rotary_emb.inv_freq", ones(16)).generates(&[]);
}

#[test]
fn the_weights_that_the_config_names_are_the_ones_read() {
    let mut model = Model::new("tied").setting("transformers_weights", json!("tuned.safetensors"));
    model.weights_name = "tuned.safetensors";
    model.sandbox.write("model/model.safetensors", fs::read(fixture("qwen3/yarn/model.safetensors")).unwrap());
    model.generates(&[]);
}

#[test]
fn a_gguf_files_unused_settings_and_tensors_are_named() {
    let sandbox = Sandbox::new();
    let mut file = fs::File::open(fixture("qwen3/q8_0.gguf")).unwrap();
    let content = gguf_file::Content::read(&mut file).unwrap();
    let read = |name: &String| (name.clone(), content.tensor(&mut file, name, &Device::Cpu).unwrap());
    let stored: Vec<(String, QTensor)> = content.tensor_infos.keys().map(read).collect();
    let extra = QTensor::quantize(&ones(64).to_dtype(DType::F32).unwrap(), GgmlDType::F32).unwrap();
    let pooling = gguf_file::Value::U32(3);
    for (name, code, word) in [("blk.0.post_ffw_norm.weight", 2, "no place"), ("mm.0.weight", 0, "qwen3.pooling_type")]
    {
        let mut metadata: Vec<_> = content.metadata.iter().map(|(key, value)| (key.as_str(), value)).collect();
        metadata.push(("qwen3.pooling_type", &pooling));
        let mut tensors: Vec<_> = stored.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        tensors.push((name, &extra));
        gguf_file::write(&mut fs::File::create(sandbox.path("model.gguf")).unwrap(), &metadata, &tensors).unwrap();
        sandbox.says("generate model.gguf --prompt light --max-tokens 1", code, &[name, word]);
    }
}
