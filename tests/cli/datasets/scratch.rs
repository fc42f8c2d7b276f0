//! The disk that unpacked images take.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use super::{TRAIN, copy};
use crate::harness::Sandbox;

/// A run that is killed when this is dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

fn start(sandbox: &Sandbox, out: &str) -> Running {
    let mut command = sandbox.command(&format!("{TRAIN} data --set train.steps=100000 --out {out}"));
    Running(command.env("TMPDIR", sandbox.path("scratch")).stderr(Stdio::null()).spawn().unwrap())
}

/// The inodes of the files that a run's job has open in the scratch folder, once it has taken three steps.
fn scratch_files(sandbox: &Sandbox, run: &Running, out: &str) -> Vec<u64> {
    let started = Instant::now();
    while fs::read_to_string(sandbox.path(out).join("metrics.jsonl")).unwrap_or_default().matches('\n').count() < 3 {
        assert!(started.elapsed() < Duration::from_secs(120), "{out} takes no steps");
        std::thread::sleep(Duration::from_millis(20));
    }
    let job = fs::read_to_string(format!("/proc/{0}/task/{0}/children", run.0.id())).unwrap();
    let descriptors = fs::read_dir(format!("/proc/{}/fd", job.trim())).unwrap().map(|entry| entry.unwrap().path());
    let folder = sandbox.path("scratch").canonicalize().unwrap();
    let in_folder = descriptors.filter(|path| path.read_link().is_ok_and(|target| target.starts_with(&folder)));
    in_folder.map(|path| path.metadata().unwrap().ino()).collect()
}

#[test]
fn the_processes_on_a_machine_unpack_into_one_nameless_file() {
    let sandbox = Sandbox::new();
    copy(&sandbox, "packed/snappy.parquet", "data/0.parquet data/1.parquet");
    fs::create_dir(sandbox.path("scratch")).unwrap();
    let first = start(&sandbox, "first");
    let files = scratch_files(&sandbox, &first, "first");
    assert_eq!(files.len(), 1);
    let second = start(&sandbox, "second");
    assert_eq!(scratch_files(&sandbox, &second, "second"), files);
    assert_eq!(fs::read_dir(sandbox.path("scratch")).unwrap().count(), 0);

    // The second read what the first had unpacked.
    let losses = |out: &str| {
        let metrics = fs::read_to_string(sandbox.path(out).join("metrics.jsonl")).unwrap();
        let loss = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["loss"].as_f64().unwrap();
        metrics.lines().take(3).map(loss).collect::<Vec<_>>()
    };
    assert_eq!(losses("second"), losses("first"));
}
