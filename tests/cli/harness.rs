//! Runs the built command in a folder of its own.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use sconce::candle::{Device, Tensor};
use sconce::runtime::weights::{WeightFile, write_safetensors};
use sconce::runtime::{Precision, RuntimeOptions};
use sconce::train::data::{Dataset, Filter, Image};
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

/// The largest difference, which is NaN if any value is.
pub fn largest_difference(got: impl IntoIterator<Item = f32>, expected: &[f32]) -> f64 {
    let got: Vec<f32> = got.into_iter().collect();
    assert_eq!(got.len(), expected.len());
    got.iter().zip(expected).map(|(got, expected)| f64::from((got - expected).abs())).max_by(f64::total_cmp).unwrap()
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

pub fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

/// One tensor of a fixture.
pub fn expected(file: &str, name: &str) -> Vec<f32> {
    floats(&WeightFile::open(fixture(file)).unwrap().load(name, &Device::Cpu).unwrap())
}

/// The packed pixels of the images at `path`.
pub fn pixels(path: impl AsRef<Path>) -> Vec<u8> {
    let images = Dataset::open(path).unwrap();
    (0..images.len()).flat_map(|index| images.load(index).unwrap().pixels().to_vec()).collect()
}

/// One of the pictures that the released encoders are compared on.
pub fn hub_square(index: usize) -> Image {
    let image = Image::open(fixture(&format!("vision-hub/images/{index}.png"))).unwrap();
    image.resize(256, 256, Filter::Bicubic).unwrap()
}

pub fn test_device() -> String {
    std::env::var("SCONCE_TEST_DEVICE").unwrap_or("cpu".into())
}

pub fn options(precision: Precision) -> RuntimeOptions {
    sconce::Runtime::options().device(test_device().parse().unwrap()).precision(precision)
}

/// An `.npy` file of `data`, whose type is `descr`.
pub fn npy(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{:<117}\n", format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}"));
    [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), data].concat()
}

/// Trains the small ViT-MAE on its four images.
pub const TRAIN: &str = "train @vision/training.toml --set model.from=@vision/mae --data @vision/images";
/// Evaluates it on them.
pub const EVAL: &str = "eval @vision/mae @vision/images";

pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).with_file_name("")).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    /// Writes the small ViT-MAE to the folder `name`, with each tensor changed or dropped by `edit`.
    pub fn edited_mae(&self, name: &str, edit: impl Fn(&str, Tensor) -> Option<Tensor>) {
        let file = WeightFile::open(fixture("vision/mae-layouts/hub.safetensors")).unwrap();
        let edited = |name: &String| Some((name.clone(), edit(name, file.load(name, &Device::Cpu).unwrap())?));
        let tensors: Vec<_> = file.tensors().iter().filter_map(|tensor| edited(&tensor.name)).collect();
        self.write(&format!("{name}/config.json"), std::fs::read(fixture("vision/mae/config.json")).unwrap());
        write_safetensors(self.path(name).join("model.safetensors"), &tensors, &[]).unwrap();
    }

    /// A run's losses, after checking that its steps are 1, 2, 3 and so on.
    #[track_caller]
    pub fn losses(&self, run: &str) -> Vec<f64> {
        self.figures(run, "loss")
    }

    /// The same for the figure `name`, from the steps that have it.
    #[track_caller]
    pub fn figures(&self, run: &str, name: &str) -> Vec<f64> {
        let text = std::fs::read_to_string(self.path(run).join("metrics.jsonl")).unwrap();
        let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert!(lines.iter().zip(1..).all(|(line, step)| line["step"] == step), "{text}");
        lines.iter().filter_map(|line| line.get(name)).map(number).collect()
    }

    /// `line` is split at spaces, and `@name` stands for a fixture. It runs on `SCONCE_TEST_DEVICE`, or else the CPU.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(program());
        if !line.contains("--device ") {
            command.args(["--device", &test_device()]);
        }
        command.args(line.split_whitespace().map(|word| word.replace('@', &fixture(""))));
        // No test may reach the addresses that weights are published at.
        command.current_dir(&self.0).env("SCONCE_WEIGHTS_MIRROR", "none");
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

/// This build of the command, or the one that `SCONCE_UNDER_TEST` names, such as an earlier release's.
pub fn program() -> std::ffi::OsString {
    std::env::var_os("SCONCE_UNDER_TEST").unwrap_or(env!("CARGO_BIN_EXE_sconce").into())
}
