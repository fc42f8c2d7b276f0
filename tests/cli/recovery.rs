//! Jobs that crash, hang or lose their device, and are started again.

use std::io::Write;
use std::process::{Output, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::*;

const RUN: &str = "--dtype bf16 --set train.steps=12 --out run";
const SAMPLED: &str = "@qwen3/tied --dtype bf16 --temperature 1 --repetition-penalty 1.2 --seed 3 --max-tokens 12";

/// Each way to end a process, as flags that still lack the fault's filters.
fn fatal_faults() -> Vec<String> {
    let kinds = ["crash", "hang"].into_iter().chain((test_device() != "cpu").then_some("oob"));
    kinds.map(|kind| format!("--hang-timeout 2 --inject-fault dtype=bf16,kind={kind}")).collect()
}

fn for_each_fatal_fault(check: impl Fn(&str) + Sync) {
    let faults = fatal_faults();
    std::thread::scope(|scope| faults.iter().for_each(|fault| drop(scope.spawn(|| check(fault)))));
}

fn restarts(result: &Value) -> u64 {
    result["runtime"]["restarts"].as_u64().unwrap()
}

fn with_input(sandbox: &Sandbox, line: &str, input: &str) -> Output {
    let mut command = sandbox.command(line);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    child.wait_with_output().unwrap()
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[test]
fn training_goes_on_after_a_fault_that_returns_in_one_module_or_in_all() {
    let healthy = Sandbox::new();
    assert_eq!(restarts(&healthy.json(&format!("{TRAIN} {RUN}"))), 0);
    for_each_fatal_fault(|fault| {
        for (filter, checkpoints) in [("site=decoder.blocks.1.mlp.fc1,after=300", 2), ("after=300", 100)] {
            let sandbox = Sandbox::new();
            let result =
                sandbox.json(&format!("{TRAIN} {RUN} --set train.checkpoint_every={checkpoints} {fault},{filter}"));
            let fallbacks = result["runtime"]["fallbacks"].as_array().unwrap();
            assert!(restarts(&result) >= 2 && !fallbacks.is_empty(), "{fault}: {result}");
            if filter.contains("site") {
                assert!(fallbacks.iter().all(|fallback| fallback["site"] == "decoder.blocks.1.mlp.fc1"), "{result}");
            }
            let [losses, expected] = [&sandbox, &healthy].map(|sandbox| sandbox.losses("run"));
            assert_eq!(losses.len(), 12);
            for (loss, expected) in losses.into_iter().zip(expected) {
                assert_close(loss, expected, 2e-2 * expected);
            }
        }
    });
}

#[test]
fn an_evaluation_ends_with_each_image_once_and_no_litter() {
    let line = format!("{EVAL} --dtype bf16 --batch 1 --csv out/scores.csv");
    let run = |flags: &str| {
        let sandbox = Sandbox::new();
        std::fs::create_dir(sandbox.path("out")).unwrap();
        let result = sandbox.json(&format!("{line} {flags}"));
        assert_eq!(sandbox.path("out").read_dir().unwrap().count(), 1);
        assert_eq!(std::fs::read_to_string(sandbox.path("out/scores.csv")).unwrap().lines().count(), 5);
        result
    };
    let healthy = run("");
    for_each_fatal_fault(|fault| {
        let result = run(&format!("{fault},site=decoder.head,after=40"));
        assert!(restarts(&result) >= 2, "{result}");
        assert_close(number(&result["loss"]), number(&healthy["loss"]), 2e-2);
    });
}

/// In f32, where a step down changes only the last bits, and so no draw.
#[test]
fn generated_text_is_neither_repeated_nor_lost() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "prompts.jsonl",
        ["one", "two", "three"].map(|prompt| json!({ "prompt": prompt }).to_string()).join("\n"),
    );
    let flags = SAMPLED.replace("bf16", "f32");
    for (line, input) in [
        (format!("generate {flags}"), "a piped prompt"),
        (format!("generate {flags} --prompts prompts.jsonl --batch 2"), ""),
        (format!("chat {flags}"), "first\n\nsecond\n/clear\nthird\n"),
    ] {
        let healthy = with_input(&sandbox, &line, input);
        assert!(healthy.status.success() && healthy.stdout.len() > 12, "{}", stderr(&healthy));
        let faulty = with_input(&sandbox, &format!("{line} --inject-fault dtype=f32,kind=crash,after=90"), input);
        assert!(faulty.status.success() && stderr(&faulty).contains("starts again"), "{line}: {}", stderr(&faulty));
        assert_eq!(String::from_utf8(faulty.stdout), String::from_utf8(healthy.stdout), "{line}");
    }
}

#[test]
fn generation_steps_around_each_fatal_fault() {
    let line = format!("generate {SAMPLED} --prompt light");
    let healthy = &Sandbox::new().json(&line)["outputs"][0];
    for_each_fatal_fault(|fault| {
        let result = Sandbox::new().json(&format!("{line} {fault},after=40"));
        let output = &result["outputs"][0];
        assert!(restarts(&result) >= 1 && output["tokens"].as_array().unwrap().len() == 12, "{result}");
        assert_eq!((&output["tokens"][2], &output["logprobs"][2]), (&healthy["tokens"][2], &healthy["logprobs"][2]));
    });
}

#[test]
fn restarts_are_bounded_and_can_be_turned_off() {
    let sandbox = Sandbox::new();
    let line = format!("{EVAL} --dtype f32 --inject-fault dtype=all,kind=crash,after=5");
    sandbox.says(&format!("{line} --restarts 2"), 1, &["(restart 2)", "crashed", "2 times without getting on"]);
    for flag in ["--restarts 0", "--strict"] {
        let said = stderr(&sandbox.expect(&format!("{line} {flag}"), 1));
        assert!(said.contains("the job crashed") && !said.contains("again"), "{said}");
    }
    let hang = format!("{EVAL} --restarts 0 --hang-timeout 1 --inject-fault dtype=all,kind=hang,after=5");
    sandbox.says(&hang, 1, &["no progress for 1s"]);

    let piped = format!("generate {SAMPLED} --prompts - --inject-fault dtype=all,kind=crash,after=40");
    let output = with_input(&sandbox, &piped, r#"{"prompt": "light"}"#);
    assert!(output.status.code() == Some(1) && stderr(&output).contains("is a pipe"), "{}", stderr(&output));
}

#[test]
fn waiting_for_input_is_no_hang() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command(&format!("chat {SAMPLED} --hang-timeout 1 --json"));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    input.write_all(b"first\n").unwrap();
    std::thread::sleep(Duration::from_secs(4));
    input.write_all(b"second\n").unwrap();
    drop(input);
    let result: Value = serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap();
    assert!(restarts(&result) == 0 && result["outputs"].as_array().unwrap().len() == 2, "{result}");
}

#[test]
fn sigterm_ends_a_job_that_hangs() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command(&format!("{TRAIN} {RUN} --inject-fault dtype=bf16,kind=hang,after=300"));
    let child = command.stderr(Stdio::piped()).spawn().unwrap();
    let start = Instant::now();
    while !std::fs::read_to_string(sandbox.path("run/metrics.jsonl")).is_ok_and(|log| log.lines().count() >= 2) {
        assert!(start.elapsed() < Duration::from_secs(120), "it never began");
        std::thread::sleep(Duration::from_millis(20));
    }
    std::thread::sleep(Duration::from_secs(3));
    // SAFETY: this only sends a signal, to a process that this test started.
    assert_eq!(unsafe { libc::kill(child.id().cast_signed(), libc::SIGTERM) }, 0);
    let asked = Instant::now();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.code() == Some(1) && stderr(&output).contains("stuck"), "{}", stderr(&output));
    assert!(asked.elapsed() < Duration::from_secs(20) && !stderr(&output).contains("again ("));
}
