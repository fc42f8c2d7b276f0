//! One runtime, shared between threads.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use sconce::Runtime;
use sconce::candle::{DType, Module, Tensor};
use sconce::runtime::protect::Linear;
use sconce::runtime::{ErrorKind, Precision};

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
