//! RAE's whole recipe against PyTorch in f64, by `tests/reference/adversarial.py`.

use std::path::PathBuf;

use candle_core::Device;
use sconce_models::source::Hub;
use sconce_runtime::weights::WeightFile;
use sconce_runtime::{AttentionMode, RuntimeOptions};
use serde_json::{Value, json};

use super::tests::{fixture_pixels, options, relative_error, values};
use super::*;
use crate::config::Config;
use crate::data::Image;

fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/adversarial").join(name)
}

fn expected(name: &str) -> Value {
    serde_json::from_slice::<Value>(&std::fs::read(fixture("expected.json")).unwrap()).unwrap()[name].take()
}

fn try_trainer(name: &str, options: RuntimeOptions, settings: &[&str]) -> Result<Trainer> {
    let mut config = Config::from_file(fixture(&format!("{name}.toml")))?;
    settings.iter().try_for_each(|setting| config.set(setting))?;
    let (blueprint, trainable) = config.model.open(&Hub::from_env())?;
    Trainer::new(blueprint.build(&options.open()?, trainable, 0)?, &config, 4)
}

fn trainer(name: &str, options: RuntimeOptions, settings: &[&str]) -> Trainer {
    try_trainer(name, options, settings).unwrap()
}

fn take(trainer: &mut Trainer, steps: usize) -> Vec<Value> {
    let pixels = fixture_pixels();
    (0..steps).map(|_| json!(trainer.step(&pixels, true).unwrap())).collect()
}

/// Every figure must be there in just the steps that PyTorch has it in. Logits pass through zero, so no figure counts
/// as smaller than 0.1.
///
/// The worst figure gets more room than the typical one. When a value falls on the other side of a ReLU or of the
/// rounding to 8 bits, later figures move: by up to 7e-4 between PyTorch's own f32 and f64.
#[track_caller]
fn compare_figures(name: &str, steps: &[Value]) {
    let mut errors = Vec::new();
    for (ours, theirs) in steps.iter().zip(expected(name).as_array().unwrap()) {
        let (mut ours, theirs) = (ours.as_object().unwrap().clone(), theirs.as_object().unwrap());
        let step = ours["step"].clone();
        ours.retain(|key, _| !["step", "lr", "discriminator_lr"].contains(&key.as_str()));
        assert_eq!(ours.len(), theirs.len(), "step {step} has {ours:?}");
        for (key, theirs) in theirs {
            let (ours, theirs) = (ours[key].as_f64().unwrap(), theirs.as_f64().unwrap());
            let error = (ours - theirs).abs() / theirs.abs().max(0.1);
            assert!(error <= 2e-3, "{name}, step {step}: {key} is {ours}, not {theirs}");
            errors.push(error);
        }
    }
    errors.sort_by(f64::total_cmp);
    let (median, worst) = (errors[errors.len() / 2], errors[errors.len() - 1]);
    println!("{name}: {} figures, off by {median:.1e} at the median and {worst:.1e} at worst", errors.len());
    assert!(median <= 1e-5);
}

#[test]
fn lpips_matches_pytorch_as_a_metric() {
    let [vgg, heads] = ["vgg.safetensors", "heads.pth"].map(|name| fixture(name).display().to_string());
    let lpips = Lpips::open(&options().open().unwrap(), &vgg, &heads, &Hub::from_env()).unwrap();
    let (pixels, mut others) = (fixture_pixels(), fixture_pixels());
    others.rotate_left(pixels.len() / 4);
    let [first, second] = ["odd-0.png", "odd-1.png"].map(|name| Image::open(fixture(name)).unwrap());
    let ours = [lpips.distances(&pixels, &others, 16), lpips.distances(first.pixels(), second.pixels(), 37)];
    let mut theirs: Vec<f64> = serde_json::from_value(expected("distances")).unwrap();
    theirs.extend(expected("odd_distance").as_f64());

    let ours = ours.map(Result::unwrap).concat();
    assert!(ours.len() == 5 && ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() <= 1e-5 * b), "{ours:?} {theirs:?}");
    assert_eq!(lpips.distances(&pixels, &pixels, 16).unwrap(), [0.0; 4]);
    assert!(lpips.distances(&pixels, &pixels, 8).unwrap_err().to_string().contains("at least 16"));
    assert!(lpips.distances(&pixels, &pixels[3..], 16).is_err() && lpips.distances(&pixels, &pixels, 0).is_err());
}

#[test]
fn every_term_the_adaptive_weight_and_ten_steps_match_pytorch() {
    let expected = WeightFile::open(fixture("paper.safetensors")).unwrap();
    for (options, settings) in [
        (options(), &[][..]),
        (options().attention(AttentionMode::Eager), &["train.micro_batch=3"]),
        (options(), &["train.micro_batch=1", "train.recompute=true"]),
    ] {
        let mut trainer = trainer("paper", options, settings);
        compare_figures("paper", &take(&mut trainer, 10));

        let heads = trainer.head_weights().unwrap();
        let [model, state] = &trainer.snapshot().unwrap().networks[..] else { panic!("two networks are trained") };
        let vectors = state.buffers.as_ref().unwrap();
        let parts =
            [trainer.model.weights().split(&model.weights), heads.split(&state.weights), heads.split_frozen(vectors)];
        let parts = parts.map(Result::unwrap).concat();
        assert_eq!((parts.len(), state.updates), (expected.tensors().len(), 8));
        for (name, part) in parts {
            let theirs = expected.load(&name, &Device::Cpu).unwrap();
            let error = values(&(part.flatten_all().unwrap() - theirs).unwrap().sqr().unwrap().mean_all().unwrap())[0];
            // A hundredth of what the ten steps move a weight.
            assert!(error.sqrt() <= 1e-5, "{name} is off by {}", error.sqrt());
        }
    }
}

#[test]
fn every_other_option_matches_pytorch() {
    compare_figures("options", &take(&mut trainer("options", options(), &[]), 10));
}

#[test]
fn narrow_types_give_both_networks_their_f32_gradients_within_rounding_whatever_is_pinned() {
    let gradients = |options| {
        let mut trainer = trainer("options", options, &["gan.start=0", "optimizer.lr=0", "discriminator.updates=1"]);
        take(&mut trainer, 1);
        assert_eq!(trainer.model.runtime().report().fallbacks, []);
        [&trainer.gradients, &trainer.adversary.as_ref().unwrap().gradients]
            .map(|gradients| values(&(gradients.complete().unwrap() / trainer.scale()).unwrap()))
    };
    let exact = gradients(options());
    // Rounding moves values across ReLUs, so the error goes with the root of the type's precision.
    for (precision, tolerance) in [(Precision::Bf16, 0.25), (Precision::F16, 0.09)] {
        for pin in ["dino.norm", "lpips.*_1", "*.conv1", "*.conv2", "*.logits", "dino.*.fc2", "decoder.head"] {
            for (got, exact) in gradients(options().precision(precision).pin_f32(pin)).iter().zip(&exact) {
                let error = relative_error(got, exact);
                assert!(error <= tolerance, "{precision} with {pin} pinned is off by {error}");
            }
        }
    }
}

#[test]
fn with_every_narrow_plan_broken_the_recipe_gives_the_f32_result() {
    let broken = options().precision(Precision::Bf16).inject_fault("dtype=bf16,kind=wrong,site=*".parse().unwrap());
    let [broken, exact] = [broken, options()].map(|options| take(&mut trainer("paper", options, &[]), 6));
    assert_eq!(broken, exact);
}

/// So frozen weights get no gradient, and the adaptive weight costs two products and no backward pass.
#[test]
fn the_dispatch_counts_exactly_the_analytic_flops_of_a_whole_step() {
    let linears = |tokens: u64, width: u64, mlp: u64| 2 * tokens * width * (4 * width + 2 * mlp);
    let attention = |tokens: u64, width: u64| 2 * tokens * tokens * width;
    let encoder = 2 * 16 * 27 * 16 + 2 * (linears(19, 16, 32) + 2 * attention(19, 16));
    let (embed, last_layer) = (2 * 16 * 16 * 24, 2 * 16 * 24 * 48);
    let decoder =
        |products, scores| 2 * (products * linears(17, 24, 40) + scores * attention(17, 24)) + products * last_layer;
    let vgg: u64 = [(16, 3, 8, 2), (8, 8, 12, 2), (4, 12, 16, 3), (2, 16, 16, 3), (1, 16, 20, 3)]
        .map(|(side, inputs, width, depth)| 2 * side * side * 9 * width * (inputs + (depth - 1) * width))
        .iter()
        .sum();
    let dino = |products, scores| {
        products * 2 * 9 * 48 * 64 + 3 * (products * linears(10, 64, 32) + scores * attention(10, 64))
    };
    let (first_layers, head_weights) = (3 * 64 * 64, 3 * (4 * 64 * 64 + 64));

    let generator = encoder + 2 * embed + decoder(3, 7) + 2 * last_layer + 3 * vgg + dino(2, 7) + 2 * 18 * head_weights;
    let critic = embed + decoder(1, 2) + 2 * (dino(1, 2) + 18 * (3 * head_weights - first_layers));
    // One product for the singular values alone, and two for each of two steps of the power method.
    let spectral = 5 * 2 * head_weights;
    let mut trainer = trainer("paper", options(), &["lpips.start=0", "gan.start=0", "discriminator.start=0"]);
    take(&mut trainer, 1);
    assert_eq!(trainer.model.runtime().flops(), 4 * (generator + critic) + spectral);
}

#[test]
fn files_and_settings_that_do_not_fit_are_named() {
    let path = |key: &str, name: &str| format!("{key}={}", fixture(name).display());
    for (setting, cause) in [
        (path("lpips.vgg", "dino.safetensors"), "features.0.weight is missing"),
        (path("lpips.heads", "vgg.safetensors"), "lin0.model.1.weight is missing"),
        (path("lpips.heads", "absent.pth"), "absent.pth"),
        (path("discriminator.backbone", "vgg.safetensors"), "holds no ViT"),
        (path("model.from", "../vision/mae"), "RAE only"),
        ("discriminator.depths=[3]".into(), "the blocks are 0 to 2"),
        ("discriminator.kernel=21".into(), "fit 9 tokens"),
        ("discriminator.groups=5".into(), "5 groups"),
    ] {
        let error = try_trainer("paper", options(), &[&setting]).err().unwrap();
        assert!(error.kind() == sconce_runtime::ErrorKind::Input && error.to_string().contains(cause), "{error}");
    }
}
