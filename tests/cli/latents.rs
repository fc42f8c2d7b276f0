//! SigLIP, latent statistics and the perceptual metrics, against `tests/reference/latents.py`.

use sconce::candle::{Device, Tensor};
use sconce::models::source::Hub;
use sconce::models::vision::{Autoencoder, Dinov2, Noise};
use sconce::runtime::weights::{WeightFile, write_torch};
use sconce::runtime::{Precision, Rng};
use sconce::train::checkpoint::open_model;
use sconce::train::data::Filter;

use crate::harness::*;
use crate::models::features;

const EXPECTED: &str = "latents/expected.safetensors";
/// Evaluates the small RAE with every metric.
pub const EVAL_FULLY: &str = "eval @vision/rae @latents/images.npy --dtype f32 --frechet --dinov2 @vision/dinov2 \
                              --lpips @adversarial/heads.pth --vgg @adversarial/vgg.safetensors";

/// Writes `model.yaml`: the small RAE, with the statistics in `file`.
pub fn write_yaml(sandbox: &Sandbox, file: &str) {
    let folder = fixture("vision/rae");
    let mut yaml = std::fs::read_to_string(format!("{folder}/rae.yaml")).unwrap();
    for (before, name) in [(": ", "encoder"), ("'", "encoder"), (": ", "decoder"), (": ", "model.pt")] {
        yaml = yaml.replace(&format!("{before}{name}"), &format!("{before}{folder}/{name}"));
    }
    sandbox.write("model.yaml", format!("{yaml}    normalization_stat_path: {file}\n    eps: 0.01\n"));
}

fn load(sandbox: &Sandbox, name: &str) -> Autoencoder {
    let blueprint = open_model(sandbox.path(name).to_str().unwrap(), &Hub::from_env()).unwrap();
    blueprint.load(&options(Precision::F32).open().unwrap()).unwrap()
}

/// The latents of the first two images.
fn encode(model: &Autoencoder) -> Tensor {
    model.encode(&pixels(fixture("latents/images.npy"))[..2 * 768], &vec![Noise::Seeded(Rng::new(0)); 2]).unwrap()
}

/// Requires that `sandbox` has PyTorch's statistics of `latents/images.npy` in `file`.
#[track_caller]
pub fn assert_has_the_statistics(sandbox: &Sandbox, file: &str) {
    for name in ["mean", "var"] {
        let got = WeightFile::open(sandbox.path(file)).unwrap().load(name, &Device::Cpu).unwrap();
        assert_eq!(got.dims(), [16, 4, 4]);
        assert_close(largest_difference(floats(&got), &expected("latents/stat.pt", name)), 0.0, 1e-5);
    }
}

#[test]
fn siglip_matches_transformers_at_its_own_resolution_and_another() {
    for input in [12, 6] {
        let got = features(&fixture("latents/siglip"), &pixels(fixture("vision/images")), 16, input);
        assert_close(largest_difference(floats(&got), &expected(EXPECTED, &format!("siglip.{input}"))), 0.0, 1e-5);
    }
}

#[test]
fn a_decoder_trains_on_siglip_and_its_checkpoint_and_export_hold_the_same_model() {
    let sandbox = Sandbox::new();
    let decoder = "decoder = { width = 16, layers = 1, heads = 2, patch = 4 }";
    let encoder = format!("encoder.from = '{}'", fixture("latents/siglip"));
    sandbox.write(
        "siglip.toml",
        format!("train = {{ steps = 30, batch = 4 }}\n[model]\nimage_size = 16\n{encoder}\n{decoder}"),
    );
    let run = sandbox.json("train siglip.toml --data @vision/images --out run --dtype f32 --set optimizer.lr=0.01");
    assert!(number(&run["best"]["loss"]) < 0.8 * number(&run["initial"]["loss"]), "{run}");
    assert!(std::fs::read_to_string(sandbox.path("run/final/rae.yaml")).unwrap().contains("SigLIP2wNorm"));
    for model in ["run/final", "run/checkpoints/step-00000030"] {
        assert_eq!(sandbox.json(&format!("eval {model} @vision/images --dtype f32"))["loss"], run["best"]["loss"]);
    }
}

#[test]
fn latent_statistics_are_computed_as_in_pytorch_whatever_the_batch() {
    let sandbox = Sandbox::new();
    // The first time, the model names a file that is not there yet. The second, its statistics must not be applied.
    write_yaml(&sandbox, "stat.pt");
    for batch in [1, 16] {
        let line = format!("latent-stats model.yaml @latents/images.npy --out stat.pt --dtype f32 --batch {batch}");
        assert_eq!(sandbox.json(&line)["images"], 41);
        assert_has_the_statistics(&sandbox, "stat.pt");
    }
    sandbox.says("latent-stats @vision/mae @vision/images --out stat.pt", 2, &["only an RAE"]);
}

#[test]
fn latents_are_standardised_and_restored_as_in_rae() {
    let sandbox = Sandbox::new();
    for (file, name) in [("stat-by-channel.pt", "standardised_by_channel"), ("stat.pt", "standardised")] {
        write_yaml(&sandbox, &fixture(&format!("latents/{file}")));
        let latents = encode(&load(&sandbox, "model.yaml"));
        assert_close(largest_difference(floats(&latents), &expected(EXPECTED, name)), 0.0, 1e-4);
    }
    // As RAE has them without `reshape_to_2d`.
    let by_patch =
        |name: &str| Tensor::from_vec(expected("latents/stat.pt", name), (16, 16), &Device::Cpu).unwrap().t();
    write_torch(sandbox.path("stat.pt"), &["mean", "var"].map(|name| (name.into(), by_patch(name).unwrap()))).unwrap();
    write_yaml(&sandbox, "stat.pt");
    let drawn = Tensor::from_vec(expected(EXPECTED, "drawn"), (2, 16, 16), &Device::Cpu).unwrap();
    let model = load(&sandbox, "model.yaml");
    let decoded = model.decode(&drawn).unwrap().into_iter().map(f32::from);
    assert_close(largest_difference(decoded, &expected(EXPECTED, "decoded")), 0.0, 1.0);
    assert!(model.decode(&drawn.flatten_to(1).unwrap()).unwrap_err().to_string().contains("[batch, 16, 16]"));
}

#[test]
fn a_run_carries_its_statistics_and_learns_the_same_with_them() {
    let sandbox = Sandbox::new();
    sandbox.write("stat.pt", std::fs::read(fixture("latents/stat.pt")).unwrap());
    let line = format!("{TRAIN} --set model.from=@vision/rae --set train.steps=2");
    sandbox.json(&format!("{line} --out plain"));
    sandbox.json(&format!("{line} --out run --set model.latent_statistics=stat.pt"));
    assert_eq!(sandbox.losses("run"), sandbox.losses("plain"));

    std::fs::remove_file(sandbox.path("stat.pt")).unwrap();
    sandbox.json("train --out run --resume --set train.steps=3");
    assert_has_the_statistics(&sandbox, "run/final/stat.pt");
    let [plain, exported, saved] =
        ["plain", "run", "run/checkpoints/step-00000003"].map(|name| floats(&encode(&load(&sandbox, name))));
    assert!(exported == saved && exported != plain);
}

#[test]
fn unusable_statistics_are_refused_by_name() {
    let sandbox = Sandbox::new();
    write_yaml(&sandbox, "stat.pt");
    let line = "eval model.yaml @vision/images";
    sandbox.says(line, 2, &["latent statistics", "stat.pt"]);
    for (key, shape, value, cause) in [
        ("std", (16, 4, 4), 1.0, "neither `mean` nor `var`"),
        ("mean", (16, 8, 8), 1.0, "[16, 8, 8]"),
        ("mean", (16, 4, 4), f32::NAN, "`mean` holds NaN"),
        ("var", (16, 4, 4), -1.0, "`var` holds -1"),
    ] {
        let values = Tensor::full(value, shape, &Device::Cpu).unwrap();
        write_torch(sandbox.path("stat.pt"), &[(key.into(), values)]).unwrap();
        sandbox.says(line, 2, &["stat.pt", cause]);
    }
    sandbox.says(&format!("{TRAIN} --out run --set model.latent_statistics=stat.pt"), 2, &["only an RAE"]);
}

#[test]
fn the_frechet_distance_and_lpips_match_scipy_and_pytorch() {
    let sandbox = Sandbox::new();
    let (distance, each) = (f64::from(expected(EXPECTED, "frechet")[0]), expected(EXPECTED, "lpips"));
    for batch in [3, 41] {
        let result = sandbox.json(&format!("{EVAL_FULLY} --batch {batch} --csv scores.csv"));
        eprintln!("{} against {distance}", result["frechet_dinov2"]);
        assert_close(number(&result["frechet_dinov2"]), distance, 1e-4 * distance);
        let mean = f64::from(each.iter().sum::<f32>()) / 41.0;
        assert_close(number(&result["lpips"]), mean, 1e-4 * mean);
        let table = std::fs::read_to_string(sandbox.path("scores.csv")).unwrap();
        let mut column = table.lines().map(|line| line.rsplit(',').next().unwrap());
        assert_eq!(column.next(), Some("lpips"));
        assert_close(largest_difference(column.map(|cell| cell.parse().unwrap()), &each), 0.0, 1e-3 * mean);
    }
    let frechet = "eval @vision/rae @vision/images/0.png --frechet --dinov2";
    sandbox.says(&format!("{frechet} @vision/dinov2"), 2, &["at least two images"]);
    sandbox.says(&format!("{frechet} @latents/siglip"), 2, &["not DINOv2"]);
}

#[test]
#[ignore = "needs the Hub"]
fn the_released_siglip2_and_dinov2s_class_token_match_transformers() {
    const HUB: &str = "latents/hub.safetensors";
    let pixels = [hub_square(0).pixels(), hub_square(1).pixels()].concat();
    let patches = floats(&features("google/siglip2-base-patch16-256", &pixels, 256, 256));
    let sampled = patches.chunks(256 * 768).flat_map(|image| image.chunks(768).step_by(85)).flatten().copied();
    let siglip = largest_difference(sampled, &expected(HUB, "siglip2"));

    let runtime = options(Precision::F32).open().unwrap();
    let dinov2 = Dinov2::open(&runtime, "facebook/dinov2-small", &Hub::from_env()).unwrap();
    let pixels =
        [0, 1].map(|index| hub_square(index).resize(224, 224, Filter::Bicubic).unwrap().pixels().to_vec()).concat();
    let class = largest_difference(dinov2.features(&pixels).unwrap(), &expected(HUB, "dinov2"));
    eprintln!("SigLIP2 differs by {siglip:e}, and DINOv2 by {class:e}");
    assert_close(siglip, 0.0, 5e-4);
    assert_close(class, 0.0, 5e-4);
}
