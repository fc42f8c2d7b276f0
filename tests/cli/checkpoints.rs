//! Stopping, killing and resuming runs.

use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use sconce::runtime::Rng;
use sconce_formats::sha256;

use crate::harness::*;

fn start(sandbox: &Sandbox, line: &str) -> Child {
    sandbox.command(line).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
}

fn logged_steps(sandbox: &Sandbox) -> usize {
    std::fs::read_to_string(sandbox.path("run/metrics.jsonl")).map_or(0, |text| text.lines().count())
}

#[track_caller]
fn wait_for(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(120), "timed out");
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn uninterrupted(settings: &str) -> Vec<f64> {
    let sandbox = Sandbox::new();
    sandbox.json(&format!("{TRAIN} {settings} --out run"));
    sandbox.losses("run")
}

#[test]
fn a_run_killed_at_random_moments_resumes_to_the_same_bits() {
    let (sandbox, mut rng) = (Sandbox::new(), Rng::new(0));
    let settings = "--dtype f16 --set train.steps=150 --set train.checkpoint_every=2 --set train.validate_every=7";
    let (line, mut during_a_save) = (format!("{TRAIN} {settings} --out run --resume"), 0);
    for kill in 0..12 {
        let before = logged_steps(&sandbox);
        let mut run = start(&sandbox, &line);
        if kill % 3 > 0 {
            wait_for(|| logged_steps(&sandbox) > before);
        }
        match kill % 3 {
            2 => wait_for(|| sandbox.path("run/checkpoints/.partial").exists()),
            _ => std::thread::sleep(Duration::from_micros(rng.below(60_000) as u64)),
        }
        run.kill().unwrap();
        run.wait().unwrap();
        during_a_save += usize::from(sandbox.path("run/checkpoints/.partial").exists());
    }
    assert!(during_a_save > 0 && logged_steps(&sandbox) < 150);
    sandbox.json(&line);
    assert_eq!(sandbox.losses("run"), uninterrupted(settings));
}

#[test]
fn a_signal_saves_and_stops_and_a_second_run_is_kept_out() {
    for signal in [libc::SIGINT, libc::SIGTERM] {
        let (sandbox, settings) =
            (Sandbox::new(), "--set train.steps=1000000 --set train.checkpoint_every=0 --set train.validate_every=0");
        let mut run = start(&sandbox, &format!("{TRAIN} {settings} --out run"));
        wait_for(|| logged_steps(&sandbox) > 0);
        sandbox.says(&format!("{TRAIN} {settings} --out run --resume"), 2, &["another run"]);
        // SAFETY: this only sends a signal, to our own child.
        unsafe { libc::kill(run.id().cast_signed(), signal) };
        assert_eq!(run.wait().unwrap().code(), Some(1));
        let steps = sandbox.losses("run").len();
        assert!(sandbox.path(&format!("run/checkpoints/step-{steps:08}")).exists());
        assert_eq!(
            sandbox.json(&format!("train --out run --resume --set train.steps={}", steps + 2))["steps"],
            steps + 2
        );
    }
}

#[test]
fn a_damaged_checkpoint_gives_way_to_the_one_before() {
    let (sandbox, settings) = (Sandbox::new(), "--set train.steps=9 --set train.checkpoint_every=3");
    sandbox.json(&format!("{TRAIN} {settings} --out run"));
    let losses = sandbox.losses("run");
    let flip = |step: u64, file: &str| {
        let name = format!("run/checkpoints/step-{step:08}/{file}");
        let mut bytes = std::fs::read(sandbox.path(&name)).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        sandbox.write(&name, bytes);
    };
    for file in ["model.safetensors", "optimizer.safetensors", "manifest.json"] {
        flip(9, file);
        sandbox.says("train --out run --resume", 0, &[file, "damaged", "step-00000006"]);
        assert_eq!(sandbox.losses("run"), losses);
    }
    [3, 6, 9].into_iter().for_each(|step| flip(step, "model.safetensors"));
    sandbox.says("train --out run --resume", 2, &["no whole checkpoint"]);
    assert_eq!(sandbox.losses("run"), losses);
}

#[test]
fn a_write_that_fails_leaves_the_earlier_checkpoints_whole() {
    let sandbox = Sandbox::new();
    sandbox.json(&format!("{TRAIN} --set train.steps=2 --set train.keep_checkpoints=1 --out run"));
    let mut command = sandbox.command("train --out run --resume --set train.steps=4");
    // SAFETY: both calls may be made between fork and exec. A file may then grow only so far, as on a full disk.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: 60_000, rlim_max: 60_000 });
            Ok(())
        })
    };
    let output = command.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.code() == Some(1) && stderr.contains("cannot write") && stderr.contains("step-00000002"),
        "{stderr}"
    );
    assert_eq!(std::fs::read_dir(sandbox.path("run/checkpoints")).unwrap().count(), 1);
    sandbox.says("train --out run --resume", 0, &["resuming from run/checkpoints/step-00000002"]);
    sandbox.says("train --out run --resume --set train.batch=2", 2, &["train.batch"]);
}

/// The fixture was written on a GPU by the first release, and is never regenerated.
#[test]
fn a_version_1_checkpoint_from_a_gpu_opens_and_resumes() {
    let (sandbox, folder) = (Sandbox::new(), "run/checkpoints/step-00000010");
    for entry in std::fs::read_dir(fixture("checkpoint-v1/step-00000010")).unwrap().map(Result::unwrap) {
        sandbox.write(&format!("{folder}/{}", entry.file_name().display()), std::fs::read(entry.path()).unwrap());
    }
    let tensor = &sandbox.json(&format!("inspect {folder} --device auto"))["tensors"][0];
    assert!(tensor["saved_on"] == "cuda:0" && tensor["loads_on"] == test_device(), "{tensor}");
    sandbox.json(&format!("convert {folder} copy.safetensors"));
    assert_eq!(sandbox.json(&format!("eval {folder} @vision/images"))["images"], 4);

    let result = sandbox.json("train --out run --resume --data @vision/images --device auto");
    assert!(result["steps"] == 20 && result["runtime"]["pinned"][0] == "decoder.head", "{result}");
    let loss = |path: std::path::PathBuf| -> Vec<f32> {
        let lines = std::fs::read_to_string(path).unwrap();
        lines
            .lines()
            .map(|line| number(&serde_json::from_str::<serde_json::Value>(line).unwrap()["loss"]) as f32)
            .collect()
    };
    let on_the_gpu = loss(fixture("checkpoint-v1/metrics.jsonl").into());
    assert_close(largest_difference(loss(sandbox.path("run/metrics.jsonl")), &on_the_gpu[10..]), 0.0, 1e-4);

    let manifest = format!("{folder}/manifest.json");
    sandbox.write(
        &manifest,
        std::fs::read_to_string(sandbox.path(&manifest)).unwrap().replace("\"version\": 1", "\"version\": 99"),
    );
    sandbox.write(&format!("{folder}/manifest.sha256"), sha256(sandbox.path(&manifest)).unwrap());
    sandbox.says(&format!("eval {folder} @vision/images"), 2, &["version 99", "Update"]);
}

#[test]
fn a_device_in_a_config_is_remapped_and_a_typed_one_is_not() {
    let sandbox = Sandbox::new();
    let line = format!("{TRAIN} --set train.steps=1 --set runtime.device=cuda:9 --device auto");
    sandbox.says(&format!("{line} --out a"), 0, &["cuda:9", &test_device()]);
    assert_eq!(sandbox.json(&format!("{line} --out b --device-map cuda:9=cpu"))["runtime"]["device"], "cpu");
    sandbox.says(&format!("{line} --out c --device-map cuda:9=cuda:8"), 2, &["cuda:8"]);
}
