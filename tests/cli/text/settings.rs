//! A model's own settings, and flags that would have no effect.

use super::*;

#[test]
fn a_qwen3_gguf_without_sampling_keys_samples_as_its_family_does() {
    let sandbox = Sandbox::new();
    let tokens = |flags: &str| {
        let line = format!("generate @qwen3/bf16.gguf --prompt light --max-tokens 40 {flags}");
        sandbox.json(&line)["outputs"][0]["tokens"].take()
    };
    let own = tokens("");
    assert_eq!(own, tokens("--temperature 0.6 --top-k 20 --top-p 0.95"));
    assert_ne!(own, tokens("--temperature 0"));
}

#[test]
fn max_length_ends_a_reply_unless_max_tokens_is_given() {
    let sandbox = with_model();
    amend(&sandbox, "generation_config.json", json!({"max_length": 7, "do_sample": false}));
    let length = |flags: &str| {
        let result = sandbox.json(&format!("generate model --raw --prompt 1234 {flags}"));
        items(&result["outputs"][0]["tokens"]).len()
    };
    assert_eq!([length(""), length("--max-tokens 5")], [3, 5]);
    sandbox.says("generate model --raw --prompt 1234", 0, &["cut short"]);
    sandbox.says("generate model --raw --prompt 1234567", 2, &["max_length", "--max-tokens"]);
}

#[test]
fn settings_that_are_not_applied_are_named() {
    for (file, changes, code, words) in [
        ("generation_config.json", json!({"num_return_sequences": 3}), 2, "num_return_sequences"),
        ("generation_config.json", json!({"token_healing": true}), 2, "token_healing"),
        ("generation_config.json", json!({"max_tokens": 9}), 0, "max_tokens"),
        ("generation_config.json", json!({"do_sample": null}), 0, "no do_sample"),
        ("tokenizer_config.json", json!({"split_special_tokens": true}), 2, "split_special_tokens"),
        ("tokenizer_config.json", json!({"add_bos_token": true}), 0, "add_bos_token"),
        ("tokenizer_config.json", json!({"added_tokens_decoder": {"310": {"content": "<lamp>"}}}), 2, "<lamp>"),
    ] {
        let sandbox = with_model();
        amend(&sandbox, file, changes);
        sandbox.says("generate model --prompt a --max-tokens 1", code, &[file, words]);
    }
    let sandbox = Sandbox::new();
    sandbox.says(
        "generate @qwen3/llama_q8_0.gguf --prompt a --max-tokens 1 --top-p 0.5",
        0,
        &["top_p changes nothing"],
    );
    let plain = sandbox.expect("generate @qwen3/tied --prompt a --max-tokens 1", 0);
    assert!(!String::from_utf8_lossy(&plain.stderr).contains("config.json"));
}
