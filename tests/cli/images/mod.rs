//! From images to a paper's figures: other encoders, sizes and depths, latents on disk, FID, probes and exports.

mod bands;
mod diffusers;
mod encoders;
pub mod fid;
mod manual;
mod monitor;
mod probe;
mod published;
pub mod shards;

use sconce::candle::{Device, Tensor};
use sconce::runtime::weights::WeightFile;

use crate::harness::*;

/// The tensor `name` of every shard in `folder`, in the order of their names.
pub fn read_shards(sandbox: &Sandbox, folder: &str, name: &str) -> Tensor {
    let mut paths: Vec<_> = sandbox.path(folder).read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|end| end == "safetensors"));
    paths.sort();
    let load = |path| WeightFile::open(path).unwrap().load(name, &Device::Cpu).unwrap();
    Tensor::cat(&paths.iter().map(load).collect::<Vec<_>>(), 0).unwrap()
}

/// Requires that the latents in `folder` are the tensor `name` of the fixture `file`.
#[track_caller]
fn assert_latents(sandbox: &Sandbox, folder: &str, file: &str, name: &str, tolerance: f64) {
    let got = read_shards(sandbox, folder, "latents");
    assert_eq!(got.dims(), WeightFile::open(fixture(file)).unwrap().info(name).unwrap().shape, "{name}");
    let difference = largest_difference(floats(&got), &expected(file, name));
    assert!(difference <= tolerance, "{name} is off by {difference}");
}

/// Requires that the pictures at `path` are within a level of the tensor `name` of the fixture `file`.
#[track_caller]
fn assert_pictures(sandbox: &Sandbox, path: &str, file: &str, name: &str) {
    let levels: Vec<f32> = expected(file, name).into_iter().map(f32::floor).collect();
    assert_close(largest_difference(pixels(sandbox.path(path)).into_iter().map(f32::from), &levels), 0.0, 1.0);
}
