//! One runtime, or one model, shared between threads.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use sconce::Runtime;
use sconce::candle::{DType, Module, Tensor};
use sconce::models::source::Hub;
use sconce::models::vision::{Autoencoder, Blueprint, Noise, Trainable};
use sconce::runtime::protect::Linear;
use sconce::runtime::{ErrorKind, Precision, Rng};
use sconce::train::Trainer;
use sconce::train::config::Config;

use crate::harness::*;

const WIDTH: usize = 64;

/// The outputs of a layer of ones, which are all `WIDTH * value`.
fn sum_by(runtime: &Runtime, path: &str, value: f32) -> sconce::Result<Vec<f32>> {
    let layer = Linear::new(runtime, path, Tensor::ones((WIDTH, WIDTH), DType::F32, runtime.device())?, None);
    Ok(floats(&layer.forward(&Tensor::full(value, (8, WIDTH), runtime.device())?)?))
}

fn within_a_minute<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(work()));
    receiver.recv_timeout(Duration::from_secs(60)).expect("the work hung or panicked")
}

#[test]
fn a_guarded_layer_runs_on_a_thread_that_a_guard_started() {
    let fault = "dtype=bf16,kind=wrong,after=0".parse().unwrap();
    let runtime = options(Precision::Bf16).inject_fault(fault).open().unwrap();
    let shared = runtime.clone();
    let [sound, not_finite] = within_a_minute(move || {
        [2.0, f32::NAN].map(|value| {
            let path = format!("layer_of_{value}");
            shared.guard().run(|| thread::scope(|scope| scope.spawn(|| sum_by(&shared, &path, value)).join().unwrap()))
        })
    });
    assert_eq!(sound.unwrap(), [128.0; 8 * WIDTH]);
    assert_eq!(not_finite.unwrap_err().kind(), ErrorKind::NonFinite);
    assert_eq!(runtime.report().pinned, ["layer_of_2"]);
}

#[test]
fn every_thread_gets_the_right_answer_while_a_route_turns_faulty() {
    let fault = "dtype=bf16,kind=wrong,after=40".parse().unwrap();
    let runtime = options(Precision::Bf16).inject_fault(fault).open().unwrap();
    thread::scope(|scope| {
        for thread in 0..4 {
            let runtime = &runtime;
            scope.spawn(move || {
                for value in 1..=30 {
                    let path = if value % 2 == 0 { "shared".into() } else { format!("own.{thread}") };
                    assert_eq!(sum_by(runtime, &path, value as f32).unwrap(), [(WIDTH * value) as f32; 8 * WIDTH]);
                }
            });
        }
    });
    assert!(runtime.late_faults() > 0 && runtime.report().pinned.contains(&"shared".into()));
}

#[test]
fn a_fault_that_another_thread_finds_redoes_unchecked_work() {
    let fault = "dtype=bf16,kind=wrong,after=0".parse().unwrap();
    let runtime = options(Precision::Bf16).inject_fault(fault).open().unwrap();
    let shared = runtime.clone();
    let attempts = within_a_minute(move || {
        let mut attempts = Vec::new();
        let work = || {
            attempts.push(sum_by(&shared, "layer", 1.0)?[0]);
            thread::scope(|scope| scope.spawn(|| sum_by(&shared, "layer", 1.0)).join().unwrap())
        };
        shared.guard().spot_check(false).run(work).unwrap();
        attempts
    });
    assert_eq!(attempts, [32.0, 64.0]);
}

fn trainer(precision: Precision, ema: f64) -> Trainer {
    let config =
        Config::from_toml(&format!("train = {{ steps = 40, batch = 2 }}\noptimizer = {{ lr = 0.01, ema = {ema} }}"));
    let blueprint = Blueprint::open(&fixture("vision/mae"), &Hub::from_env()).unwrap();
    let model = blueprint.build(&options(precision).open().unwrap(), Trainable::Everything, 0).unwrap();
    Trainer::new(model, &config.unwrap(), 2).unwrap()
}

fn two_images(model: &Autoencoder) -> Vec<u8> {
    (0..6 * model.image_size().pow(2)).map(|index| (index * 37) as u8).collect()
}

fn loss_of(model: &Autoencoder) -> f64 {
    let noise = [0, 1].map(|seed| Noise::Seeded(Rng::new(seed)));
    model.reconstruct(&two_images(model), &noise).unwrap()[0].loss
}

#[test]
fn a_clone_that_is_evaluated_during_training_sees_whole_steps_only() {
    let mut alone = trainer(Precision::Bf16, 0.0);
    let pixels = two_images(alone.model());
    let mut after_each_step = vec![loss_of(alone.model())];
    for _ in 0..40 {
        alone.step(&pixels, false).unwrap();
        after_each_step.push(loss_of(alone.model()));
    }

    let mut watched = trainer(Precision::Bf16, 0.0);
    let clone = watched.model().clone();
    let done = AtomicBool::new(false);
    let mut seen = thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            std::iter::from_fn(|| (!done.load(Ordering::Relaxed)).then(|| loss_of(&clone))).collect::<Vec<_>>()
        });
        let outcome = (0..40).try_for_each(|_| watched.step(&pixels, false).map(drop));
        done.store(true, Ordering::Relaxed);
        outcome.unwrap();
        watcher.join().unwrap()
    });
    seen.dedup();
    assert!(seen.len() > 3, "the threads did not overlap: {seen:?}");
    assert!(seen.iter().all(|loss| after_each_step.contains(loss)), "{seen:?} against {after_each_step:?}");
    assert_eq!(loss_of(&clone), after_each_step[40]);
}

#[test]
fn the_averaged_model_is_left_alone_by_later_steps() {
    for (precision, ema) in [(Precision::F32, 0.5), (Precision::Bf16, 0.5), (Precision::F32, 0.0)] {
        let mut trainer = trainer(precision, ema);
        let pixels = two_images(trainer.model());
        trainer.step(&pixels, true).unwrap();
        let averaged = trainer.averaged_model().unwrap();
        let before = loss_of(&averaged);
        trainer.step(&pixels, true).unwrap();
        assert_eq!(loss_of(&averaged), before, "{precision} with an average of {ema}");
        assert!((loss_of(&trainer.averaged_model().unwrap()) - before).abs() > 0.0);
    }
}

/// Opening a GPU waits for all of it, which the driver does not allow while any stream is being recorded.
#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU"]
fn opening_a_gpu_during_another_threads_recording_blames_no_kernel() {
    use sconce::candle::Device;
    use sconce::runtime::ops::{Replay, Workspace};

    let through_sconce = || options(Precision::F32).strict(true).open().is_ok();
    let around_sconce = || Device::new_cuda_with_stream(0).is_ok();
    for (open, succeeds) in [(through_sconce as fn() -> bool, true), (around_sconce, false)] {
        let runtime = options(Precision::F32).strict(true).open().unwrap();
        let site = runtime.site("layer");
        let ones = site.upload(vec![1.0; WIDTH * WIDTH], (WIDTH, WIDTH), Precision::F32).unwrap();
        let (openers, calls) = (std::cell::RefCell::new(Vec::new()), std::cell::Cell::new(0));
        let work = || {
            // The second call is the one that is recorded.
            if calls.replace(calls.get() + 1) == 1 {
                openers.borrow_mut().push(thread::spawn(open));
                thread::sleep(Duration::from_secs(2));
            }
            site.linear(&ones, &ones, None, Precision::F32)
        };
        let (mut replay, workspace) = (Replay::default(), Workspace::default());
        for _ in 0..3 {
            let sums = replay.run(&runtime, &workspace, ones.id(), work).unwrap();
            assert_eq!(site.download(&sums).unwrap(), [WIDTH as f32; WIDTH * WIDTH]);
        }
        assert_eq!(openers.take().pop().unwrap().join().unwrap(), succeeds);
        assert_eq!(calls.get() == 2, succeeds, "only a sound recording is replayed");
        assert!(runtime.report().fallbacks.is_empty());
    }
}
