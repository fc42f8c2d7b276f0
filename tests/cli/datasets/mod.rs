//! Data sets as people keep them.

mod formats;
#[cfg(target_os = "linux")]
mod scratch;
mod splits;

use crate::harness::{Sandbox, fixture};

/// Takes the data next.
const EVAL: &str = "eval @vision/mae";
/// Takes two steps on the data that comes next.
const TRAIN: &str = "train @vision/training.toml --set model.from=@vision/mae --set train.steps=2 --data";

/// Copies a file that `tests/reference/data_sets.py` wrote to each of the space-separated `names`.
fn copy(sandbox: &Sandbox, file: &str, names: &str) {
    let contents = std::fs::read(fixture(&format!("datasets/{file}"))).unwrap();
    for name in names.split(' ') {
        sandbox.write(name, &contents);
    }
}
