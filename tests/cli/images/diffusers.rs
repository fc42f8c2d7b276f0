//! diffusers' `AutoencoderRAE`, against `tests/reference/diffusers_rae.py`.

use sconce::candle::{DType, Device};
use sconce::runtime::weights::WeightFile;

use super::{assert_latents, assert_pictures};
use crate::harness::*;

const EXPECTED: &str = "diffusers/expected.safetensors";
const WEIGHTS: &str = "diffusion_pytorch_model.safetensors";

#[test]
fn a_folder_of_diffusers_gives_its_latents_and_pictures_also_through_either_export() {
    let sandbox = Sandbox::new();
    assert!(sandbox.json("export @diffusers/rae home")["caveat"].is_null());
    sandbox.json("export home back --format diffusers");
    for (model, out) in [("@diffusers/rae", "a"), ("back", "b")] {
        sandbox.json(&format!("encode {model} @vision/images --out {out}/latents --dtype f32"));
        assert_latents(&sandbox, &format!("{out}/latents"), EXPECTED, "latents", 2e-5);
        sandbox.json(&format!("decode {model} {out}/latents --out {out}/pictures --dtype f32"));
        assert_pictures(&sandbox, &format!("{out}/pictures"), EXPECTED, "picture");
    }

    let theirs = WeightFile::open(fixture(&format!("diffusers/rae/{WEIGHTS}"))).unwrap();
    let ours = WeightFile::open(sandbox.path("back").join(WEIGHTS)).unwrap();
    let is_weight = |name: &str| !name.starts_with("_latents") && !name.ends_with("mask_token");
    for tensor in theirs.tensors() {
        let [ours, theirs] = [&ours, &theirs].map(|file| file.load(&tensor.name, &Device::Cpu).unwrap());
        let is_same = ours.dims() == theirs.dims() && floats(&ours) == floats(&theirs.to_dtype(DType::F32).unwrap());
        assert!(is_same || !is_weight(&tensor.name), "{}", tensor.name);
    }
}

#[test]
fn what_diffusers_cannot_hold_or_is_not_an_rae_is_refused_by_name() {
    let sandbox = Sandbox::new();
    for (model, cause) in
        [("@vision/mae", "ViT-MAE"), ("@vision/rae", "released shape"), ("@diffusers/rae --image-size 8", "sin-cos")]
    {
        sandbox.says(&format!("export {model} out --format diffusers"), 2, &["cannot hold", cause]);
    }
    assert!(!sandbox.path("out").exists());
    sandbox.write("vae/config.json", r#"{ "_class_name": "AutoencoderKL" }"#);
    sandbox.says("eval vae @vision/images", 2, &["AutoencoderKL", "only \"AutoencoderRAE\""]);
}
