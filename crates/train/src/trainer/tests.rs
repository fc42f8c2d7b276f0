//! Against PyTorch, by `tests/reference/vision.py`.

use std::path::PathBuf;

use candle_core::Device;
use sconce_models::source::Hub;
use sconce_models::vision::{Blueprint, Task, Trainable};
use sconce_runtime::weights::WeightFile;
use sconce_runtime::{AttentionMode, Runtime, RuntimeOptions};

use super::*;
use crate::LossInput;
use crate::config::Config;
use crate::data::Dataset;

fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/vision").join(name)
}

pub(super) fn options() -> RuntimeOptions {
    let device = std::env::var("SCONCE_TEST_DEVICE").unwrap_or("cpu".into());
    Runtime::options().device(device.parse().unwrap()).precision(Precision::F32)
}

pub(super) fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

/// The norm of the difference over the norm of `expected`.
pub(super) fn relative_error(got: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(got.len(), expected.len());
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>();
    (squares(&mut got.iter().zip(expected).map(|(got, expected)| got - expected))
        / squares(&mut expected.iter().copied()))
    .sqrt()
}

pub(super) fn fixture_pixels() -> Vec<u8> {
    let dataset = Dataset::open(fixture("images")).unwrap();
    (0..dataset.len()).flat_map(|index| dataset.load(index).unwrap().pixels().to_vec()).collect()
}

struct Case {
    trainer: Trainer,
    expected: WeightFile,
    images: Tensor,
}

impl Case {
    fn new(kind: &str, options: RuntimeOptions, settings: &[&str]) -> Self {
        Self::training(kind, if kind == "mae" { Trainable::Everything } else { Trainable::Decoder }, options, settings)
    }

    fn training(kind: &str, trainable: Trainable, options: RuntimeOptions, settings: &[&str]) -> Self {
        let mut config = Config::from_file(fixture("training.toml")).unwrap();
        settings.iter().for_each(|setting| config.set(setting).unwrap());
        let blueprint = Blueprint::open(fixture(kind).to_str().unwrap(), &Hub::from_env()).unwrap();
        let model = blueprint.build(&options.open().unwrap(), trainable, 0).unwrap();
        let expected = WeightFile::open(fixture(&format!("{kind}-expected.safetensors"))).unwrap();
        Self {
            images: model.upload(&fixture_pixels()).unwrap(),
            trainer: Trainer::new(model, &config, 4).unwrap(),
            expected,
        }
    }

    fn expected(&self, name: &str) -> Vec<f32> {
        values(&self.expected.load(name, &Device::Cpu).unwrap())
    }

    fn step(&mut self) -> Step {
        let noise = match self.trainer.model.architecture().task {
            Task::Mae { .. } => self
                .expected("noise")
                .chunks(self.trainer.model.architecture().patches())
                .skip(4 * self.trainer.step as usize)
                .take(4)
                .map(|row| Noise::Mask(row.into()))
                .collect(),
            _ => self.trainer.noise(4),
        };
        self.trainer.step_with(&self.images, &noise, true).unwrap()
    }

    /// Compares every trained parameter's part of `flat`, and returns how many there are.
    #[track_caller]
    fn compare(&self, group: &str, flat: &Tensor, tolerance: f32) -> usize {
        let parts = self.trainer.model.weights().split(&flat.to_device(&Device::Cpu).unwrap()).unwrap();
        for (name, part) in &parts {
            let error = relative_error(&values(part), &self.expected(&format!("{group}.{name}")));
            assert!(error <= tolerance, "{group} of {name} is off by {error}");
        }
        parts.len()
    }

    #[track_caller]
    fn compare_first_gradient(mut self, tolerance: f32) -> usize {
        self.step();
        self.compare(
            "gradient",
            &(self.trainer.gradients.complete().unwrap() / self.trainer.scale()).unwrap(),
            tolerance,
        )
    }
}

/// By `tests/reference/bands.py`.
#[test]
fn a_non_square_model_of_five_deep_channels_has_pytorchs_gradients_and_losses() {
    let blueprint = Blueprint::open(fixture("../bands/mae").to_str().unwrap(), &Hub::from_env()).unwrap();
    let model = blueprint.build(&options().open().unwrap(), Trainable::Everything, 0).unwrap();
    let expected = WeightFile::open(fixture("../bands/expected.safetensors")).unwrap();
    let mut case = Case {
        images: expected.load("images", model.runtime().device()).unwrap(),
        trainer: Trainer::new(model, &Config::from_file(fixture("training.toml")).unwrap(), 4).unwrap(),
        expected,
    };
    let mut losses = vec![case.step().loss as f32];
    assert_eq!(case.compare("gradient", case.trainer.gradients.complete().unwrap(), 1e-4), 36);
    losses.extend((1..20).map(|_| case.step().loss as f32));
    assert!(relative_error(&losses, &case.expected("losses")) <= 1e-5);
}

#[test]
fn every_gradient_matches_pytorch() {
    for kind in ["mae", "rae"] {
        for (options, settings) in [
            (options(), &[][..]),
            (options().attention(AttentionMode::Eager), &[]),
            (options(), &["train.micro_batch=3"]),
            (options(), &["train.micro_batch=1", "train.recompute=true"]),
        ] {
            let case = Case::new(kind, options, settings);
            let in_pytorch =
                case.expected.tensors().iter().filter(|tensor| tensor.name.starts_with("gradient.")).count();
            assert_eq!(case.compare_first_gradient(1e-5), in_pytorch);
        }
    }
}

#[test]
fn twenty_steps_match_pytorch() {
    for kind in ["mae", "rae"] {
        let mut case = Case::new(kind, options(), &[]);
        let steps: Vec<Step> = (0..20).map(|_| case.step()).collect();
        for (step, (loss, norm)) in steps.iter().zip(case.expected("losses").into_iter().zip(case.expected("norms"))) {
            assert!(relative_error(&[step.loss as f32], &[loss]) <= 1e-5, "{kind}: {step:?} against {loss}");
            assert!(relative_error(&[step.grad_norm as f32], &[norm]) <= 1e-4, "{kind}: {step:?} against {norm}");
        }
        assert!(steps.iter().any(|step| step.grad_norm > case.trainer.optimizer.config.clip), "nothing was clipped");
        case.compare("weights", case.trainer.model.weights().trained(), 1e-4);
        case.compare("average", case.trainer.optimizer.average.as_ref().unwrap(), 1e-4);
    }
}

#[test]
fn a_decoder_on_a_frozen_encoder_gets_the_same_gradients() {
    assert_eq!(Case::training("mae", Trainable::Decoder, options(), &[]).compare_first_gradient(1e-5), 31);
}

#[test]
fn narrow_types_give_gradients_within_their_rounding_whatever_is_pinned() {
    for (precision, tolerance) in [(Precision::Bf16, 5e-2), (Precision::F16, 6e-3)] {
        for pin in ["encoder.norm", "*.qkv", "*.core", "*.proj", "*.fc1", "*.fc2", "*embed"] {
            Case::new("mae", options().precision(precision).pin_f32(pin), &[]).compare_first_gradient(tolerance);
        }
    }
}

#[test]
fn a_loss_scale_that_overflows_is_lowered_and_the_step_redone() {
    let mut case = Case::new("mae", options().precision(Precision::F16), &[]);
    case.trainer.loss_scale.factor = 2f64.powi(30);
    let runtime = case.trainer.model.runtime().clone();
    case.compare_first_gradient(6e-3);
    assert_eq!((runtime.report().fallbacks, runtime.report().pinned), (vec![], vec![]));
}

#[test]
fn a_loss_written_in_candle_gives_the_same_gradients() {
    let mut case = Case::new("rae", options(), &["train.micro_batch=2"]);
    case.trainer
        .set_loss(Box::new(|images: &LossInput| (&images.reconstruction - &images.original)?.abs()?.mean_all()));
    case.compare_first_gradient(1e-5);

    let mut case = Case::new("rae", options(), &[]);
    case.trainer.set_loss(Box::new(|images: &LossInput| images.reconstruction.detach().mean_all()));
    assert!(
        case.trainer
            .step_with(&case.images, &case.trainer.noise(4), true)
            .unwrap_err()
            .to_string()
            .contains("no gradient")
    );
}

#[test]
fn the_dispatch_counts_exactly_the_analytic_flops() {
    let attention = |tokens: u64, width: u64| 2 * tokens * tokens * width;
    let linears = |tokens: u64, width: u64, mlp: u64| 2 * tokens * width * (4 * width + 2 * mlp);
    // A trained linear layer has three products, and attention has two forward and five backward.
    let block = |tokens, width, mlp| 3 * linears(tokens, width, mlp) + 7 * attention(tokens, width);
    let (patch_embed, embed, head) = (2 * 6 * 48 * 16, 2 * 7 * 16 * 24, 2 * 16 * 24 * 48);
    let each_image = 2 * patch_embed + 2 * block(7, 16, 40) + 3 * embed + 2 * block(17, 24, 32) + 3 * head;
    for attention in [AttentionMode::Fused, AttentionMode::Eager] {
        let mut case = Case::new("mae", options().attention(attention), &[]);
        case.step();
        assert_eq!(case.trainer.model.runtime().flops(), 4 * each_image);
    }
}

#[test]
fn with_every_narrow_plan_broken_training_gives_the_f32_result() {
    for kind in ["mae", "rae"] {
        let losses = |options| {
            let mut case = Case::new(kind, options, &[]);
            [(); 3].map(|()| case.step().loss)
        };
        // With `site`, the start-up probe passes, so each module must find out for itself.
        let broken = options().precision(Precision::Bf16).inject_fault("dtype=bf16,kind=wrong,site=*".parse().unwrap());
        assert_eq!(losses(broken), losses(options()));
    }
}
