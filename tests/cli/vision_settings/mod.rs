//! What an image model's files and flags state is honoured, or refused by name.

mod checkpoints;
mod many_images;
mod preprocessors;

use serde_json::Value;

use crate::harness::*;

/// What `tests/reference/vision_settings.py` computed.
fn reference() -> Value {
    serde_json::from_slice(&std::fs::read(fixture("vision-settings/expected.json")).unwrap()).unwrap()
}

/// The loss of a ViT-MAE on the reference's images of `shape`, under its masks.
#[track_caller]
fn masked_loss(sandbox: &Sandbox, model: &str, shape: &str) -> f64 {
    let line = format!("eval {model} @vision-settings/{shape} --mask-noise @vision-settings/noise.npy --dtype f32");
    number(&sandbox.json(&line)["loss"])
}

fn copy(sandbox: &Sandbox, from: &str, to: &str) {
    sandbox.write(to, std::fs::read(fixture(from)).unwrap());
}

/// The small RAE, as `rae.yaml`.
fn copy_rae(sandbox: &Sandbox) {
    for name in ["rae.yaml", "model.pt", "decoder/config.json", "encoder/config.json", "encoder/model.safetensors"] {
        copy(sandbox, &format!("vision/rae/{name}"), name);
    }
}
