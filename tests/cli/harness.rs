//! Runs the built command in a folder of its own.
#![allow(dead_code)]

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

/// A committed file under `tests/fixtures`.
pub fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// A file of the shared data, which must be there.
pub fn shared(name: &str) -> String {
    let path = format!("{}/data/{name}", std::env::var("SCONCE_SHARED").expect("SCONCE_SHARED names the shared data"));
    assert!(Path::new(&path).exists(), "{path} is missing");
    path
}

/// Fails on NaN too.
#[track_caller]
pub fn assert_close(got: f64, expected: f64, tolerance: f64) {
    assert!((got - expected).abs() <= tolerance, "{got} is not within {tolerance} of {expected}");
}

pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `line` is split at spaces, and `@name` stands for a fixture. It runs on `SCONCE_TEST_DEVICE`, or else the CPU.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_sconce"));
        if !line.contains("--device ") {
            command.args(["--device", &std::env::var("SCONCE_TEST_DEVICE").unwrap_or("cpu".into())]);
        }
        command.args(line.split_whitespace().map(|word| word.replace('@', &fixture(""))));
        command.current_dir(&self.0);
        command
    }

    #[track_caller]
    pub fn expect(&self, line: &str, code: i32) -> Output {
        let output = self.command(line).output().unwrap();
        assert_eq!(output.status.code(), Some(code), "sconce {line}\n{}", String::from_utf8_lossy(&output.stderr));
        output
    }

    /// The one JSON object that a successful command prints.
    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_slice(&self.expect(&format!("{line} --json"), 0).stdout).unwrap()
    }

    /// Requires the exit code, and that stderr has each of `words`.
    #[track_caller]
    pub fn says(&self, line: &str, code: i32, words: &[&str]) {
        let stderr = String::from_utf8(self.expect(line, code).stderr).unwrap();
        assert!(words.iter().all(|word| stderr.contains(word)), "sconce {line} did not say {words:?}:\n{stderr}");
    }
}
