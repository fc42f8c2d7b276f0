//! Fixtures for this crate's tests.

use std::path::{Path, PathBuf};

use sconce_models::source::{Hub, ModelSource};
use sconce_runtime::gguf::Gguf;
use sconce_runtime::{ErrorKind, Precision, Result, Runtime, RuntimeOptions};
use serde_json::Value;

use crate::{LanguageModel, ModelFiles, Sampling, Settings, Tokenizer};

pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

pub fn shared(name: &str) -> PathBuf {
    Path::new(&std::env::var("SCONCE_SHARED").expect("SCONCE_SHARED is set")).join("data/qwen3").join(name)
}

pub fn json_fixture(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(fixture(name)).unwrap()).unwrap()
}

pub fn source(name: impl AsRef<Path>) -> ModelSource {
    ModelSource::resolve(name.as_ref().to_str().unwrap(), &Hub::from_env()).unwrap()
}

pub fn tiny_gguf(name: &str) -> Gguf {
    Gguf::open(fixture("qwen3").join(name)).unwrap()
}

pub fn tiny_tokenizer() -> Tokenizer {
    Tokenizer::from_file(fixture("qwen3/tied/tokenizer.json")).unwrap()
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &str) {
    let error = result.err().unwrap_or_else(|| panic!("expected an error with {words:?}"));
    assert!(error.kind() == ErrorKind::Input && error.to_string().contains(words), "{words}: {error}");
}

/// Qwen3's real `tokenizer.json`.
pub fn qwen3_json() -> Value {
    let gzip = std::process::Command::new("gzip").arg("-dc").arg(shared("tokenizer.json.gz")).output().unwrap();
    serde_json::from_slice(&gzip.stdout).unwrap()
}

pub fn in_f32() -> RuntimeOptions {
    Runtime::options().precision(Precision::F32)
}

/// Loads a name from `expected.json`, such as `tied --quant nf4`.
pub fn load(name: &str, options: RuntimeOptions) -> Result<LanguageModel> {
    let (name, quantisation) = name.split_once(" --quant ").map_or((name, None), |(name, to)| (name, to.parse().ok()));
    let files = ModelFiles::open(fixture("qwen3").join(name).to_str().unwrap(), &Hub::from_env())?;
    files.load(&options.open()?, quantisation)
}

pub fn greedy(model: &LanguageModel, max_tokens: usize) -> Settings {
    Settings { sampling: Sampling::default(), max_tokens, ..model.files().settings() }
}

pub fn numbers<T: serde::de::DeserializeOwned>(json: &Value) -> Vec<T> {
    serde_json::from_value(json.clone()).unwrap()
}

pub fn prompts(model: &LanguageModel, cases: &Value) -> Vec<Vec<u32>> {
    let encode = |case: &Value| match (case["prompt"].as_str().unwrap(), case["raw"] == true) {
        (text, true) => model.files().encode_raw(text).unwrap(),
        (text, false) => model.files().encode(text).unwrap(),
    };
    cases.as_array().unwrap().iter().map(encode).collect()
}
