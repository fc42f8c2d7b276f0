//! `sconce::fit` on users' own models.

use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use sconce::candle::{self, DType, Device, Module, Tensor};
use sconce::fit::{Config, Data, Fit, Progress, Ranks, Summary};
use sconce::nn::{self, Variables};
use sconce::runtime::weights::WeightFile;
use sconce::runtime::{Precision, Rng, RuntimeOptions};
use sconce::{Error, ErrorKind, Result};

use crate::harness::*;

fn mse(predictions: &Tensor, targets: &Tensor) -> candle::Result<Tensor> {
    (predictions - targets)?.sqr()?.mean_all()
}

/// By `tests/reference/layers.py`.
#[test]
fn losses_weights_and_figures_match_pytorch_whatever_the_micro_batch() {
    let file = WeightFile::open(fixture("nn/fit.safetensors")).unwrap();
    let load = |name: &str| file.load(name, &Device::Cpu).unwrap();
    for micro_batch in [21, 5] {
        let sandbox = Sandbox::new();
        let variables = Variables::new(&options(Precision::F32).open().unwrap(), 0);
        let model = nn::mlp(4, 8, variables.builder()).unwrap();
        variables.load(&file.under("first").unwrap()).unwrap();
        let config = format!(
            "train = {{ steps = 12, batch = 21, micro_batch = {micro_batch} }}
             optimizer = {{ lr = 0.05, warmup = 2, schedule = 'linear', weight_decay = 0.1, clip = 0.3, ema = 0.5 }}"
        );
        let val = (load("val_x"), load("val_y"));
        let summary = Fit::new(&variables, Config::from_toml(&config).unwrap(), sandbox.path("run"))
            .validate_regression(&val, |(x, y)| Ok((model.forward(x)?, y.clone())))
            .validation_batch(micro_batch - 1)
            .inverse_scaling(|scaled| scaled.affine(8.0, 15.0))
            .train(&(load("x"), load("y")), |(x, y)| mse(&model.forward(x)?, y))
            .unwrap();

        let losses = sandbox.losses("run").into_iter().map(|loss| loss as f32);
        assert_close(largest_difference(losses, &floats(&load("losses"))), 0.0, 1e-5);
        let figures = summary.validation.unwrap();
        let figures = [figures.mse, figures.mae, figures.r2].map(|figure| figure.unwrap() as f32);
        assert_close(largest_difference(figures, &floats(&load("figures"))), 0.0, 1e-4);
        let exported = WeightFile::open(summary.model.unwrap()).unwrap();
        for (name, variable) in variables.named() {
            assert_close(largest_difference(floats(&variable), &floats(&load(&format!("average.{name}")))), 0.0, 1e-5);
            assert_eq!(floats(&exported.load(&name, &Device::Cpu).unwrap()), floats(&variable));
        }
        assert!(sandbox.path("run/tensorboard").is_dir() && sandbox.figures("run", "val_r2").len() == 1);
        sandbox.says("inspect run", 0, &[]);
    }
}

/// Windows of 8 readings of a sine, and the reading after each.
fn sines(seed: u64, count: usize) -> (Tensor, Tensor) {
    let mut rng = Rng::new(seed);
    let phases: Vec<f32> = (0..count).map(|_| 6.3 * rng.uniform() as f32).collect();
    let readings = phases.iter().flat_map(|phase| (0..9).map(move |time| (phase + 0.5 * time as f32).sin()));
    let readings = Tensor::from_iter(readings, &Device::Cpu).unwrap().reshape((count, 9)).unwrap();
    (readings.narrow(1, 0, 8).unwrap(), readings.narrow(1, 8, 1).unwrap())
}

const FORECAST: &str = "
train = { steps = 60, batch = 16, check_every = 10, validate_every = 30, checkpoint_every = 5 }
optimizer = { lr = 0.01, ema = 0.5 }";

/// Fits a convolution, attention and a linear layer, from any checkpoint in `out`.
fn forecast(options: RuntimeOptions, out: &Path) -> Result<Summary> {
    let ranks = Ranks::join(None)?;
    let variables = Variables::new(&ranks.open_runtime(options)?, 0);
    let conv = nn::conv1d(1, 8, 3, Default::default(), variables.builder().pp("conv"))?;
    let norm = nn::layer_norm(8, 1e-5, variables.builder().pp("norm"))?;
    let attention = nn::self_attention(8, 1, variables.builder().pp("attention"))?;
    let head = nn::linear(48, 1, variables.builder().pp("head"))?;
    let model = |x: &Tensor| {
        let x = x.unsqueeze(1)?.apply(&conv)?.t()?;
        (x.apply(&norm)?.apply(&attention)? + x)?.flatten_from(1)?.apply(&head)
    };
    let val = sines(1, 51);
    Fit::new(&variables, Config::from_toml(FORECAST)?, out)
        .resume(true)
        .ranks(&ranks)
        .validate_regression(&val, |(x, y)| Ok((model(x)?, y.clone())))
        .train(&sines(0, 200), |(x, y)| mse(&model(x)?, y))
}

fn r2(summary: &Summary) -> f64 {
    summary.validation.unwrap().r2.unwrap()
}

#[test]
fn each_kind_of_fault_in_each_kind_of_layer_ends_with_a_fallback_and_the_healthy_result() {
    let sandbox = Sandbox::new();
    let healthy = forecast(options(Precision::Bf16), &sandbox.path("healthy")).unwrap();
    assert!(r2(&healthy) > 0.95 && healthy.runtime.fallbacks.is_empty(), "{healthy:?}");
    let losses = |run: &str| sandbox.losses(run).into_iter().map(|loss| loss as f32).collect::<Vec<_>>();
    forecast(options(Precision::F32), &sandbox.path("f32")).unwrap();
    // How far rounding alone takes two runs apart.
    let drift = largest_difference(losses("f32"), &losses("healthy"));
    for site in ["conv", "attention.core", "head"] {
        for (kind, when) in [("wrong", ""), ("wrong", ",after=330"), ("nan", ",after=330"), ("error", ",after=330")] {
            let fault = format!("dtype=bf16,kind={kind},site={site}{when}");
            let run = format!("{site}-{kind}{when}");
            let summary =
                forecast(options(Precision::Bf16).inject_fault(fault.parse().unwrap()), &sandbox.path(&run)).unwrap();
            assert_eq!(summary.runtime.pinned, [site], "{fault}");
            assert_close(r2(&summary), r2(&healthy), 0.01);
            // Any steps that the fault spoiled were taken again.
            assert_close(largest_difference(losses(&run), &losses("healthy")), 0.0, 4.0 * drift);
        }
    }
}

#[test]
fn f16_finds_a_loss_scale_and_learns() {
    let sandbox = Sandbox::new();
    let summary = forecast(options(Precision::F16).strict(true), &sandbox.path("sines")).unwrap();
    assert!(r2(&summary) > 0.95, "{summary:?}");

    // Its first gradients are over 1, so they overflow at the first scale.
    let [narrow, wide] = [Precision::F16, Precision::F32].map(|precision| {
        let model = Line::in_precision(precision);
        let fit = model.fit("steps = 60", &sandbox.path(&precision.to_string()));
        fit.train(&line(3.0), |batch| model.loss(batch)).unwrap()
    });
    assert!(narrow.runtime.fallbacks.is_empty(), "{narrow:?}");
    assert_close(narrow.loss, wide.loss, 1e-3);
    let manifest = fs::read_to_string(sandbox.path("f16/checkpoints/step-00000060/manifest.json")).unwrap();
    let scale = number(&serde_json::from_str::<serde_json::Value>(&manifest).unwrap()["loss_scale"]["factor"]);
    assert!(scale < 65_536.0, "no gradient overflowed");
}

const CHILD: &str = "SCONCE_TEST_FORECAST_IN";

/// This program, as a process that runs [`forecast`] when it gets to the test `name`.
pub fn child(name: &str, out: &Path) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", name]).env(CHILD, out);
    command
}

/// Returns whether this process is a [`child`], and has done its work.
pub fn serve_as_child() -> bool {
    let Some(out) = std::env::var_os(CHILD) else { return false };
    forecast(options(Precision::F32), out.as_ref()).unwrap();
    true
}

#[test]
fn killed_at_random_moments_it_resumes_to_the_same_bits() {
    if serve_as_child() {
        return;
    }
    let sandbox = Sandbox::new();
    let start = |run: &str| {
        let mut command = child("fit::killed_at_random_moments_it_resumes_to_the_same_bits", &sandbox.path(run));
        command.stdout(Stdio::null()).spawn().unwrap()
    };
    assert!(start("whole").wait().unwrap().success());
    let logged = || fs::read_to_string(sandbox.path("killed/metrics.jsonl")).map_or(0, |text| text.lines().count());
    let mut rng = Rng::new(5);
    let mut kills = 0;
    for after_step in [3, 9, 14, 24, 29, 39] {
        let (mut process, began) = (start("killed"), Instant::now());
        while logged() < after_step && began.elapsed() < Duration::from_secs(60) {
            std::thread::sleep(Duration::from_millis(1));
        }
        std::thread::sleep(Duration::from_micros(rng.below(10_000) as u64));
        process.kill().unwrap();
        kills += usize::from(!process.wait().unwrap().success());
    }
    assert!(kills >= 3 && start("killed").wait().unwrap().success(), "{kills} kills came in time");
    assert_eq!(sandbox.losses("killed"), sandbox.losses("whole"));
    let [killed, whole] =
        ["killed", "whole"].map(|run| fs::read(sandbox.path(run).join("final/model.safetensors")).unwrap());
    assert!(killed == whole);
}

/// One weight and a scalar gain, which learn `y = 3 x`, and a frozen offset.
struct Line {
    variables: Variables,
    layer: nn::Linear,
    gain: Tensor,
    offset: Tensor,
}

impl Line {
    fn new() -> Self {
        Self::in_precision(Precision::F32)
    }

    fn in_precision(precision: Precision) -> Self {
        let variables = Variables::new(&options(precision).open().unwrap(), 0);
        let weights = variables.builder();
        let weight = weights.get_with_hints((1, 1), "weight", candle_nn::Init::Const(0.0)).unwrap();
        let gain = weights.get_with_hints((), "gain", candle_nn::Init::Const(1.0)).unwrap();
        let offset = weights.get_with_hints(1, "offset", candle_nn::Init::Const(0.0)).unwrap();
        variables.freeze("offset").unwrap();
        Self { layer: nn::Linear::new(variables.runtime(), "line", weight, None), gain, offset, variables }
    }

    fn loss(&self, (x, y): &(Tensor, Tensor)) -> candle::Result<Tensor> {
        mse(&self.layer.forward(x)?.broadcast_mul(&self.gain)?.broadcast_add(&self.offset)?, y)
    }

    fn fit<'a>(&self, config: &str, out: &Path) -> Fit<'a> {
        let config = format!("train = {{ batch = 4, {config} }}\noptimizer = {{ lr = 0.1, warmup = 0 }}");
        Fit::new(&self.variables, Config::from_toml(&config).unwrap(), out)
    }
}

fn line(gradient: f64) -> (Tensor, Tensor) {
    let x = Tensor::new(&[[1f32], [2.0], [-1.0], [0.5]], &Device::Cpu).unwrap();
    (x.clone(), (x * gradient).unwrap())
}

#[test]
fn early_stopping_leaves_the_best_weights_in_the_variables() {
    let (sandbox, model, val) = (Sandbox::new(), Line::new(), line(1.0));
    let mut losses = Vec::new();
    let summary = model
        .fit("steps = 100, validate_every = 1, patience = 3", &sandbox.path("run"))
        .validate(&val, |batch| model.loss(batch))
        .on_progress(|progress| {
            if let Progress::Validated(figures) = progress {
                losses.push(figures.loss);
            }
        })
        .train(&line(3.0), |batch| model.loss(batch))
        .unwrap();
    let best = summary.best.unwrap();
    assert!(summary.stopped_early && summary.steps == best.step + 3 && summary.validation == Some(best), "{summary:?}");
    assert!(losses.iter().all(|loss| *loss >= best.loss));
    let batch = val.batch(&[0, 1, 2, 3], model.variables.runtime().device()).unwrap();
    assert_close(floats(&model.loss(&batch).unwrap())[0].into(), best.loss, 1e-7);
    assert_eq!(floats(&model.offset), [0.0]);
}

#[test]
fn a_batch_that_does_not_fit_is_halved() {
    let (sandbox, refusals) = (Sandbox::new(), Cell::new(0));
    for (run, room) in [("roomy", 4), ("tight", 1)] {
        let model = Line::new();
        let loss = |batch: &(Tensor, Tensor)| {
            if batch.0.dim(0)? > room {
                refusals.set(refusals.get() + 1);
                return Err(Error::new(ErrorKind::OutOfMemory, "no room").into());
            }
            model.loss(batch)
        };
        model.fit("steps = 5", &sandbox.path(run)).train(&line(3.0), loss).unwrap();
    }
    assert!(refusals.get() >= 2);
    for (tight, roomy) in sandbox.losses("tight").into_iter().zip(sandbox.losses("roomy")) {
        assert_close(tight, roomy, 1e-5);
    }
}

#[test]
fn a_checkpoint_from_another_device_resumes_here() {
    let sandbox = Sandbox::new();
    let resume = |steps: &str| {
        let model = Line::new();
        model.fit(steps, &sandbox.path("run")).resume(true).train(&line(3.0), |batch| model.loss(batch)).unwrap()
    };
    let first = resume("steps = 3");
    let checkpoint = "run/checkpoints/step-00000003";
    let manifest = sandbox.path(checkpoint).join("manifest.json");
    let text = fs::read_to_string(&manifest).unwrap();
    let moved = text.replace(&format!("\"device\": \"{}\"", first.runtime.device), "\"device\": \"cuda:7\"");
    assert_ne!(moved, text);
    fs::write(&manifest, moved).unwrap();
    sandbox.write(&format!("{checkpoint}/manifest.sha256"), sconce_formats::sha256(&manifest).unwrap());
    let second = resume("steps = 6");
    assert!(second.steps == 6 && second.loss < first.loss && second.runtime.device == first.runtime.device);
}

#[test]
fn mistakes_are_named() {
    let sandbox = Sandbox::new();
    let fails = |run: &str, words: &str, attempt: &dyn Fn(&Line, Fit) -> Result<Summary>| {
        let model = Line::new();
        let error = attempt(&model, model.fit("steps = 2", &sandbox.path(run))).unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains(words), "{error}");
    };
    let plain = |model: &Line, fit: Fit| fit.train(&line(3.0), |batch| model.loss(batch));
    let (x, y) = line(3.0);
    fails("a", "4 samples and another has 2", &|model, fit| {
        fit.train(&(x.clone(), y.narrow(0, 0, 2)?), |batch| model.loss(batch))
    });
    fails("b", "no samples", &|_, fit| fit.train(&x.narrow(0, 0, 0)?, |x| x.mean_all()));
    fails("c", "the batch's mean", &|model, fit| fit.train(&x, |x| model.layer.forward(x)));
    fails("d", "no gradient to gain.", &|model, fit| fit.train(&x, |x| model.layer.forward(x)?.mean_all()));
    fails("e", "`validate_regression`", &|model, fit| plain(model, fit.inverse_scaling(|y| Ok(y.clone()))));
    fails("f", "is f16", &|model, fit| {
        model.variables.builder().to_dtype(DType::F16).get(2, "narrow")?;
        plain(model, fit)
    });

    let model = Line::new();
    plain(&model, model.fit("steps = 2", &sandbox.path("done"))).unwrap();
    fails("done", "already holds a run", &plain);
    fails("done", "model.extra", &|model, fit| {
        model.variables.builder().get(2, "extra")?;
        plain(model, fit.resume(true))
    });
    for (text, words) in [
        ("train.stpes = 1", "stpes"),
        ("optimizer.lr = -1", "`optimizer.lr`"),
        ("train.recompute = true", "own models"),
    ] {
        assert!(Config::from_toml(text).unwrap_err().to_string().contains(words), "{text}");
    }
}
