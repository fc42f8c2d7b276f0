//! `generate --prompts … --out …`.

use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::*;

const GENERATE: &str = "generate @qwen3/tied --dtype f32 --temperature 1 --max-tokens 12 --prompts in.jsonl";

fn write_prompts(sandbox: &Sandbox, count: usize) {
    let line = |index| format!("{}\n", json!({ "id": format!("q{index}"), "prompt": format!("lamp {index}") }));
    sandbox.write("in.jsonl", (0..count).map(line).collect::<String>());
}

/// In the order of the input.
fn results(sandbox: &Sandbox) -> Vec<Value> {
    let text = std::fs::read_to_string(sandbox.path("out.jsonl")).unwrap();
    let mut results: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    results.sort_by_key(|result| result["line"].as_u64());
    results
}

#[track_caller]
fn assert_each_line_is_answered_once(sandbox: &Sandbox) {
    let expected = sandbox.json(GENERATE)["outputs"].as_array().unwrap().clone();
    let results = results(sandbox);
    assert_eq!(results.len(), expected.len());
    for ((result, expected), line) in results.iter().zip(&expected).zip(1..) {
        assert!(
            result["line"] == line && ["id", "tokens", "text"].iter().all(|key| result[key] == expected[key]),
            "{result}"
        );
    }
}

#[test]
fn a_run_that_is_killed_at_seven_tenths_resumes_with_each_line_answered_once() {
    for signal in [libc::SIGKILL, libc::SIGINT] {
        let sandbox = Sandbox::new();
        write_prompts(&sandbox, 200);
        let line = format!("{GENERATE} --out out.jsonl --batch 2");
        let mut child = sandbox.command(&line).stdin(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let written = || std::fs::read_to_string(sandbox.path("out.jsonl")).unwrap_or_default();
        let start = Instant::now();
        while written().lines().count() < 140 {
            assert!(start.elapsed() < Duration::from_secs(120), "it never got there");
            std::thread::sleep(Duration::from_millis(1));
        }
        // SAFETY: this only sends a signal, to a process that this test started.
        assert_eq!(unsafe { libc::kill(child.id().cast_signed(), signal) }, 0);
        assert!(!child.wait().unwrap().success());
        // The job dies a moment after its supervisor.
        std::fs::File::open(sandbox.path("out.jsonl")).unwrap().lock().unwrap();
        let before = written();
        assert!(before.lines().count() < 200);
        sandbox.write("out.jsonl", before.clone() + r#"{"line":199,"id":"q19"#);

        sandbox.says(&line, 2, &["--resume"]);
        assert_eq!(sandbox.json(&format!("{line} --resume"))["answered"], 200);
        assert!(written().starts_with(&before));
        assert_each_line_is_answered_once(&sandbox);
    }
}

#[test]
fn a_crash_repeats_no_line() {
    let sandbox = Sandbox::new();
    write_prompts(&sandbox, 12);
    let result =
        sandbox.json(&format!("{GENERATE} --out out.jsonl --batch 2 --inject-fault dtype=f32,kind=crash,after=400"));
    assert!(number(&result["runtime"]["restarts"]) >= 1.0);
    assert_each_line_is_answered_once(&sandbox);
}

#[test]
fn a_bad_line_gets_its_error_and_is_tried_again_once_mended() {
    let sandbox = Sandbox::new();
    let schema = json!({ "type": "json_object", "schema": { "const": 7 } });
    let lines = [
        json!({ "prompt": "a", "n": 2, "metadata": [1] }).to_string(),
        "{\"prompt\": \"a\"".into(),
        String::new(),
        json!({ "id": 4, "prompt": "a", "temprature": 0 }).to_string(),
        json!({ "prompt": [1, 2, 3], "response_format": schema, "echo": true, "logprobs": 2 }).to_string(),
        json!({ "prompt": "a", "logit_bias": { "303": 100 }, "max_tokens": 2 }).to_string(),
    ];
    sandbox.write("in.jsonl", lines.join("\r\n"));
    let line = format!("{GENERATE} --out out.jsonl --resume");
    sandbox.says(&line, 1, &["line 2: not JSON", "line 4: not supported: \"temprature\""]);
    let first = results(&sandbox);
    assert_ne!(first[0]["outputs"][0]["tokens"], first[0]["outputs"][1]["tokens"]);
    assert!(first[0]["metadata"] == json!([1]) && first[1]["error"].is_string() && first[2]["id"] == 4);
    assert!(first[3]["text"] == "7" && first[3]["prompt_logprobs"][1]["top_logprobs"][1].is_array(), "{}", first[3]);
    assert_eq!([&first[4]["reasoning"], &first[4]["answer"]], ["<think>", ""]);

    let mended = lines.join("\n").replace("\"a\"\n", "\"a\"}\n").replace("temprature", "temperature");
    sandbox.write("in.jsonl", &mended);
    sandbox.expect(&line, 0);
    let second = results(&sandbox);
    assert!(second.len() == 5 && second.iter().all(|result| result.get("error").is_none()) && second[0] == first[0]);

    sandbox.write("in.jsonl", format!("\n{mended}"));
    sandbox.says(&line, 2, &["has changed since"]);
    assert_eq!(results(&sandbox), second);
}

#[test]
fn no_other_file_is_written_over() {
    let sandbox = Sandbox::new();
    write_prompts(&sandbox, 2);
    sandbox.says(&format!("{GENERATE} --out in.jsonl --resume"), 2, &["among the inputs"]);
    for text in ["my notes", "{\"a\": 1}\n", "[1,"] {
        sandbox.write("notes", text);
        sandbox.says(&format!("{GENERATE} --out notes --resume"), 2, &["no result of `generate`"]);
        assert_eq!(std::fs::read_to_string(sandbox.path("notes")).unwrap(), text);
    }
    let other_run = std::fs::File::create(sandbox.path("out.jsonl")).unwrap();
    other_run.lock().unwrap();
    sandbox.says(&format!("{GENERATE} --out out.jsonl"), 2, &["another run"]);
}
