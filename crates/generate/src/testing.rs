//! Fixtures for this crate's tests.

use std::path::{Path, PathBuf};

use sconce_models::source::{Hub, ModelSource};
use sconce_runtime::gguf::Gguf;
use sconce_runtime::{ErrorKind, Result};
use serde_json::Value;

use crate::Tokenizer;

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
