//! Released models and published files.

use sconce::models::qwen3::{Cache, Checkpoint, Feed, Qwen3, Qwen3Config};
use sconce::runtime::Precision;

use crate::harness::*;

const EXPECTED: &str = "vision-hub/expected.safetensors";

#[test]
#[ignore = "needs the Hub"]
fn vit_mae_base_matches_transformers_on_png_files() {
    let result = Sandbox::new()
        .json("eval facebook/vit-mae-base @vision-hub/images --mask-noise @vision-hub/noise.npy --dtype f32");
    eprintln!("loss {} against {}", result["loss"], expected(EXPECTED, "loss")[0]);
    assert_close(number(&result["loss"]), expected(EXPECTED, "loss")[0].into(), 1e-4);
}

#[test]
#[ignore = "needs the Hub and the shared data"]
fn vit_mae_base_has_the_reference_loss_on_real_photos() {
    let (photos, noise) = (shared("photos/val"), shared("photos/val_mask_noise.npy"));
    let result = Sandbox::new().json(&format!("eval facebook/vit-mae-base {photos} --mask-noise {noise} --dtype f32"));
    eprintln!("loss {}", result["loss"]);
    assert_eq!(result["images"], 100);
    assert_close(number(&result["loss"]), 0.296511, 0.005 * 0.296511);
}

#[test]
#[ignore = "needs the Hub"]
fn dinov2_features_match_transformers() {
    let pixels = [hub_square(0).pixels(), hub_square(1).pixels()].concat();
    for name in ["facebook/dinov2-small", "facebook/dinov2-with-registers-small"] {
        let features = floats(&crate::models::features(name, &pixels, 256, 224));
        let sampled = features.chunks(256 * 384).flat_map(|image| image.chunks(384).step_by(51)).flatten().copied();
        let difference = largest_difference(sampled, &expected(EXPECTED, name));
        eprintln!("{name} differs by {difference:e}");
        assert_close(difference, 0.0, 5e-4);
    }
}

#[test]
#[ignore = "needs the Hub and the shared data"]
fn an_rae_decoder_draws_what_raes_own_code_draws() {
    let sandbox = Sandbox::new();
    let line = format!(
        "reconstruct {} {} --out out --dtype f32 --device auto",
        shared("rae/rae.yaml"),
        shared("rae/input.png")
    );
    sandbox.says(&line, 0, &["cuda:1"]);
    let wanted: Vec<f32> = pixels(shared("rae/expected.png")).into_iter().map(f32::from).collect();
    assert_close(
        largest_difference(pixels(sandbox.path("out/input.png")).into_iter().map(f32::from), &wanted),
        0.0,
        1.0,
    );
}

#[test]
#[ignore = "needs the shared data"]
fn every_published_qwen3_config_builds_and_runs_one_layer() {
    let runtime = options(Precision::F32).open().unwrap();
    let files = std::fs::read_dir(shared("qwen3")).unwrap().map(|entry| entry.unwrap().path().join("config.json"));
    let files: Vec<_> = files.filter(|file| file.exists()).collect();
    assert_eq!(files.len(), 7);
    for file in files {
        let mut config =
            Qwen3Config::from_json(&serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap()).unwrap();
        (config.num_hidden_layers, config.vocab_size) = (1, 1024);
        let model = Qwen3::load(&runtime, &Checkpoint::random(config, 0), None).unwrap();
        let logits = model
            .session()
            .advance(&mut [Feed { cache: &mut Cache::default(), tokens: &[1, 2] }], true)
            .unwrap()
            .row(0)
            .unwrap();
        assert!(
            logits.len() == 1024 && logits.iter().all(|logit| logit.is_finite()) && logits[0] != logits[1],
            "{}",
            file.display()
        );
    }
}

#[test]
#[ignore = "needs the shared data"]
fn published_checkpoints_report_their_devices_and_land_on_this_machines() {
    let sandbox = Sandbox::new();
    for (file, saved_on) in [
        ("team36_rfesr.zip.cuda1.pt", "cuda:1"),
        ("omniglot_feature_encoder.legacy.cuda1.pkl", "cuda:1"),
        ("lpips_v0.1_vgg.legacy.cuda0.pth", "cuda:0"),
    ] {
        let result = sandbox.json(&format!("inspect {} --device auto", shared(&format!("torch_checkpoints/{file}"))));
        let tensors = result["tensors"].as_array().unwrap();
        assert!(
            !tensors.is_empty()
                && tensors.iter().all(|tensor| tensor["saved_on"] == saved_on && tensor["loads_on"] == test_device())
        );
    }
}
