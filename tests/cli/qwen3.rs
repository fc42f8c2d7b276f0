use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::harness::{Sandbox, assert_close, fixture, largest_difference, number, test_device};

fn expected(model: &str) -> Vec<Value> {
    let all: Value = serde_json::from_slice(&fs::read(fixture("qwen3/expected.json")).unwrap()).unwrap();
    all[model].as_array().unwrap().clone()
}

/// Writes the model's raw prompts to `prompts.jsonl`, and returns their cases.
fn raw_cases(sandbox: &Sandbox, model: &str) -> Vec<Value> {
    let cases: Vec<Value> = expected(model).into_iter().filter(|case| case["raw"] == true).collect();
    let lines: Vec<String> = cases.iter().map(|case| json!({"prompt": case["prompt"]}).to_string()).collect();
    fs::write(sandbox.path("prompts.jsonl"), lines.join("\n")).unwrap();
    cases
}

const GREEDY: &str = "--raw --prompts prompts.jsonl --temperature 0 --max-tokens 12";

#[track_caller]
fn assert_outputs(result: &Value, cases: &[Value]) {
    assert_outputs_within(result, cases, 2e-3);
}

fn logprobs(outputs: &[Value]) -> Vec<f32> {
    outputs
        .iter()
        .flat_map(|output| output["logprobs"].as_array().unwrap())
        .map(|logprob| number(logprob) as f32)
        .collect()
}

fn assert_outputs_within(result: &Value, cases: &[Value], tolerance: f64) {
    assert_eq!(result["outputs"].as_array().unwrap().len(), cases.len());
    for (output, case) in result["outputs"].as_array().unwrap().iter().zip(cases) {
        ["text", "prompt_tokens", "tokens"].iter().for_each(|key| assert_eq!(output[key], case[key]));
        assert_eq!(output["finish_reason"], "length");
        for (got, expected) in output["logprobs"].as_array().unwrap().iter().zip(case["logprobs"].as_array().unwrap()) {
            assert_close(got.as_f64().unwrap(), expected.as_f64().unwrap(), tolerance);
        }
    }
}

fn copy_model(sandbox: &Sandbox, name: &str) {
    fs::create_dir(sandbox.path(name)).unwrap();
    for file in fs::read_dir(fixture(&format!("qwen3/{name}"))).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), sandbox.path(name).join(file.file_name())).unwrap();
    }
}

#[test]
fn generate_gives_transformers_tokens_as_json_and_as_text() {
    let sandbox = Sandbox::new();
    for model in ["tied --quant nf4", "q4_k_m.gguf"] {
        let (cases, line) = (raw_cases(&sandbox, model), format!("generate @qwen3/{model} {GREEDY} --dtype f32"));
        assert_outputs(&sandbox.json(&line), &cases);
        let texts: Vec<&str> = cases.iter().map(|case| case["text"].as_str().unwrap()).collect();
        assert_eq!(String::from_utf8(sandbox.expect(&line, 0).stdout).unwrap(), texts.join("\n\n") + "\n");
    }
}

#[test]
fn the_seed_and_the_templates_flags_decide_the_reply() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("tools.json"), r#"[{"name": "lamp"}]"#).unwrap();
    let run = |flags: &str| {
        sandbox.json(&format!("generate @qwen3/tied --prompt light --max-tokens 9 {flags}"))["outputs"][0].take()
    };
    let plain = run("--seed 1");
    assert_eq!(plain, run("--seed 1"));
    assert_ne!(plain["tokens"], run("--seed 2")["tokens"]);
    let length = |output: Value| output["prompt_tokens"].as_array().unwrap().len();
    for flags in ["--system wall", "--tools tools.json", "--thinking off"] {
        assert!(length(run(flags)) > length(plain.clone()), "{flags}");
    }
}

#[test]
fn faults_end_in_the_f32_result_or_the_right_exit_code() {
    let sandbox = Sandbox::new();
    let (cases, line) =
        (raw_cases(&sandbox, "int8"), format!("generate @qwen3/int8 {GREEDY} --dtype bf16 --inject-fault"));
    // A GPU steps down to TF32, which must be as close to f32 as healthy bf16 is.
    let bf16 = sandbox.json(&format!("{line} dtype=f16,kind=nan"));
    let first = |outputs: &[Value]| logprobs(outputs)[..8].to_vec();
    let bf16_error = largest_difference(first(bf16["outputs"].as_array().unwrap()), &first(&cases));
    for fault in ["kind=crash", "kind=wrong,site=*", "kind=nan,after=3"] {
        let result = sandbox.json(&format!("{line} dtype=bf16,{fault}"));
        assert_outputs_within(&result, &cases, if test_device() == "cpu" { 2e-3 } else { bf16_error });
        assert_ne!(result["runtime"]["fallbacks"], json!([]));
    }
    sandbox.says(&format!("{line} dtype=all,kind=wrong"), 3, &["no route"]);
    sandbox.says(&format!("{line} dtype=bf16,kind=wrong,after=40 --strict"), 3, &["strict"]);
    sandbox.says(&format!("{line} dtype=bf16,kind=crash,after=40 --restarts 0"), 1, &["crashed"]);
}

#[test]
fn doctor_runs_three_phases_even_with_bf16_broken() {
    let result = Sandbox::new().json("doctor @qwen3/tied --dtype bf16 --inject-fault dtype=bf16,kind=wrong");
    let statuses = |start: &str, dtype: &str| -> Vec<&Value> {
        let chosen = |check: &&Value| check["name"].as_str().unwrap().starts_with(start) && check["dtype"] == dtype;
        result["checks"].as_array().unwrap().iter().filter(chosen).map(|check| &check["status"]).collect()
    };
    assert_eq!(statuses("gemm", "bf16")[0], "fail");
    assert_eq!(statuses("generate", "f32"), ["pass"; 4]);
}

#[test]
fn ctrl_c_stops_a_reply_and_the_chat_goes_on() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command("chat @qwen3/tied --temperature 0 --max-tokens 8000");
    let mut chat = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output) = (chat.stdin.take().unwrap(), BufReader::new(chat.stdout.take().unwrap()));
    for turn in ["light\n", "night\n"] {
        input.write_all(turn.as_bytes()).unwrap();
        output.read_exact(&mut [0]).unwrap();
        // SAFETY: this only sends a signal, to our own child.
        unsafe { libc::kill(chat.id().cast_signed(), libc::SIGINT) };
        assert!(output.read_until(b'\n', &mut Vec::new()).unwrap() < 4000);
    }
    drop(input);
    output.read_to_end(&mut Vec::new()).unwrap();
    assert!(chat.wait().unwrap().success());
}

#[test]
fn perplexity_and_bench_report_their_figures() {
    let sandbox = Sandbox::new();
    let score = sandbox.json("perplexity @qwen3/tied @smollm2/README.md --window 50");
    let tokens = score["tokens"].as_u64().unwrap();
    assert_eq!(score["scored"], tokens - tokens.div_ceil(50));
    // Random weights predict worse than a uniform guess.
    assert!(score["perplexity"].as_f64().unwrap() > 320.0);
    let speed = sandbox.json("bench qwen3 --gguf @qwen3/q8_0.gguf --batch 2 --prompt-tokens 9 --new-tokens 4");
    assert!(["first_token_ms", "decode_tokens_per_s"].iter().all(|key| speed[key].as_f64().unwrap() > 0.0));
}

#[test]
fn bad_prompts_and_models_are_refused_by_name() {
    let sandbox = Sandbox::new();
    sandbox.says("generate @qwen3/tied --prompt=", 2, &["empty"]);
    sandbox.says(&format!("generate @qwen3/yarn --raw --prompt {}", "1".repeat(513)), 2, &["513", "context of 512"]);
    sandbox.says("generate @qwen3/tied --prompt a --top-p 2", 2, &["top_p"]);
    copy_model(&sandbox, "untied");
    fs::remove_file(sandbox.path("untied/model-00002-of-00002.safetensors")).unwrap();
    sandbox.says("generate untied --prompt a", 2, &["model-00002-of-00002.safetensors"]);
}

/// The weights are a sparse file of 896 GiB, so reading them would never end.
#[test]
fn a_model_too_large_for_memory_is_refused_before_it_is_read() {
    let (sandbox, side) = (Sandbox::new(), 1u64 << 18);
    copy_model(&sandbox, "tied");
    let read = |name: &str| fs::read(sandbox.path(name)).unwrap();
    let mut config: Value = serde_json::from_slice(&read("tied/config.json")).unwrap();
    (config["hidden_size"], config["intermediate_size"], config["vocab_size"]) =
        (json!(side), json!(side), json!(side));
    fs::write(sandbox.path("tied/config.json"), config.to_string()).unwrap();

    let weights = read("tied/model.safetensors");
    let len = u64::from_le_bytes(weights[..8].try_into().unwrap()) as usize;
    let (mut header, mut end): (Value, _) = (serde_json::from_slice(&weights[8..8 + len]).unwrap(), 0);
    for (name, tensor) in header.as_object_mut().unwrap().iter_mut().filter(|(name, _)| *name != "__metadata__") {
        let shape = match name.rsplit('.').nth(1).unwrap() {
            "q_norm" | "k_norm" => vec![32],
            "q_proj" => vec![128, side],
            "k_proj" | "v_proj" => vec![64, side],
            "o_proj" => vec![side, 128],
            _ => vec![side; tensor["shape"].as_array().unwrap().len()],
        };
        let start = end;
        end += 2 * shape.iter().product::<u64>();
        (tensor["shape"], tensor["data_offsets"]) = (json!(shape), json!([start, end]));
    }
    let (header, mut file) = (header.to_string(), fs::File::create(sandbox.path("tied/model.safetensors")).unwrap());
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len(8 + header.len() as u64 + end).unwrap();
    sandbox.says("generate tied --prompt a", 1, &["GiB of memory", "nf4"]);
}
