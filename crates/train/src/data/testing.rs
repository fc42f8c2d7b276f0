//! Pictures, fixtures and checks shared by the tests of data, metrics and output.

use std::borrow::Cow;
use std::fmt::Debug;
use std::path::{Path, PathBuf};

use sconce_runtime::{ErrorKind, Result};
use serde::de::DeserializeOwned;

use super::{Dataset, Image};

/// A file that `tests/reference/images.py` wrote.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/images").join(name)
}

/// One section of the expected values.
pub fn reference<T: DeserializeOwned>(section: &str) -> T {
    serde_json::from_slice(&std::fs::read(fixture(&format!("expected/{section}.json"))).unwrap()).unwrap()
}

pub fn shared_data(name: &str) -> PathBuf {
    Path::new(&std::env::var_os("SCONCE_SHARED").expect("SCONCE_SHARED names the shared folder"))
        .join("data")
        .join(name)
}

/// The same picture as `noise` in the reference script.
pub fn noise(width: usize, height: usize, seed: usize) -> Image {
    let value = |index: usize| {
        let mixed = ((index + seed * 7919) as u32).wrapping_mul(2_654_435_761);
        ((mixed ^ (mixed >> 15)).wrapping_mul(2_246_822_519) >> 24) as u8
    };
    Image::new(width, height, (0..width * height * 3).map(value).collect()).unwrap()
}

/// `noise(8, 8, index)` as `{index}.png`, cut short at the indices `damaged`.
pub fn noise_dataset(images: usize, damaged: &[usize]) -> Dataset {
    let file = |index| {
        let mut png = noise(8, 8, index).to_png().unwrap();
        png.truncate(if damaged.contains(&index) { 60 } else { usize::MAX });
        (format!("{index}.png"), Cow::Owned(png))
    };
    Dataset::from_encoded((0..images).map(file).collect())
}

pub fn digest(image: &Image) -> u32 {
    crc32fast::hash(image.pixels())
}

pub fn load_all(dataset: &Dataset) -> Vec<Image> {
    (0..dataset.len()).map(|index| dataset.load(index).unwrap()).collect()
}

/// The message of a result that must be an input error.
#[track_caller]
pub fn input_error<T: Debug>(result: Result<T>) -> String {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Input, "{error}");
    error.to_string()
}
