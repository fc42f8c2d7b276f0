//! Prompts, chat templates and tokenizers.

mod lines;
mod piped;
mod settings;
mod templates;
mod tokens;

use std::fs;
use std::io::Write;
use std::process::{Output, Stdio};

use sconce::generate::Tokenizer;
use serde_json::{Value, json};

use crate::harness::{Sandbox, fixture};

/// Runs `prompts.jsonl` on the folder `model`, for the sake of the prompts' tokens.
const LINES: &str = "generate model --prompts prompts.jsonl --max-tokens 1";

fn read_json(name: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture(name)).unwrap()).unwrap()
}

/// A part of what `tests/reference/qwen3_prompts.py` wrote.
fn reference(key: &str) -> Value {
    read_json("text/prompts.json")[key].take()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().filter(|items| !items.is_empty()).unwrap()
}

/// Each item's `key`.
fn column(list: &Value, key: &str) -> Vec<Value> {
    items(list).iter().map(|item| item[key].clone()).collect()
}

/// A sandbox with the tiny model in the folder `model`.
fn with_model() -> Sandbox {
    let sandbox = Sandbox::new();
    for file in fs::read_dir(fixture("qwen3/tied")).unwrap().map(Result::unwrap) {
        sandbox.write(&format!("model/{}", file.file_name().display()), fs::read(file.path()).unwrap());
    }
    sandbox
}

fn with_template(template: &str) -> Sandbox {
    let sandbox = with_model();
    sandbox.write("model/chat_template.jinja", template);
    sandbox
}

fn write_lines(sandbox: &Sandbox, lines: &[Value]) {
    sandbox.write("prompts.jsonl", lines.iter().map(|line| line.to_string() + "\n").collect::<String>());
}

/// Sets `changes` in one of the model's JSON files.
fn amend(sandbox: &Sandbox, name: &str, changes: Value) {
    let mut json = read_json(&format!("qwen3/tied/{name}"));
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    sandbox.write(&format!("model/{name}"), json.to_string());
}

/// The text of an output's prompt, without its special tokens.
fn prompt_text(output: &Value) -> String {
    let ids: Vec<u32> = serde_json::from_value(output["prompt_tokens"].clone()).unwrap();
    Tokenizer::from_file(fixture("qwen3/tied/tokenizer.json")).unwrap().decode(&ids)
}

fn run_with_input(sandbox: &Sandbox, line: &str, input: impl AsRef<[u8]>) -> Output {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(input.as_ref()).unwrap();
    drop(writer);
    sandbox.command(&format!("{line} --json")).stdin(Stdio::from(reader)).output().unwrap()
}

#[track_caller]
fn outputs(run: &Output) -> Value {
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
    serde_json::from_slice::<Value>(&run.stdout).unwrap()["outputs"].take()
}

fn user(content: &str) -> Value {
    json!({"role": "user", "content": content})
}
