//! `Streamer` from the outside. Expected values come from tests/reference/stream_metrics.py.
#![allow(clippy::disallowed_methods)]

use std::cell::Cell;

use candle_core::{DType, Device, Module, Tensor, Var};
use serde_json::Value;

use super::*;
use crate::{Error, ErrorKind};

const CPU: &Device = &Device::Cpu;

struct Reference(Value);

impl Reference {
    fn load() -> Self {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/stream/regression.json");
        Self(serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap())
    }

    fn matrix(&self, name: &str) -> Tensor {
        Tensor::new(serde_json::from_value::<Vec<Vec<f32>>>(self.0[name].clone()).unwrap(), CPU).unwrap()
    }

    fn model(&self) -> impl Module {
        let weight = self.matrix("weight");
        move |x: &Tensor| x.matmul(&weight)?.tanh()
    }

    fn check(&self, case: &str, metrics: &RegressionMetrics) {
        for (name, value) in serde_json::to_value(metrics).unwrap().as_object().unwrap() {
            let (got, expected) = (value.as_f64().unwrap(), self.0[case][name].as_f64().unwrap());
            assert!((got - expected).abs() <= 1e-6 * expected.abs(), "{case} {name}: {got} against {expected}");
        }
    }
}

fn log_cosh(predictions: &Tensor, targets: &Tensor) -> candle_core::Result<Tensor> {
    let error = (predictions - targets)?;
    ((error.exp()? + error.neg()?.exp()?)? / 2.0)?.log()?.mean_all()
}

fn counting(samples: usize) -> Tensor {
    Tensor::arange(0_f32, samples as f32, CPU).unwrap().unsqueeze(1).unwrap()
}

fn identity(x: &Tensor) -> candle_core::Result<Tensor> {
    Ok(x.clone())
}

fn lowered() -> Limits {
    Limits::of(CPU).unwrap().max_grid_slots(100).max_elements(20_000)
}

fn predictions(streamer: &Streamer, inputs: &Tensor) -> crate::Result<(Vec<f64>, StreamReport)> {
    let mut values = Vec::new();
    let report = streamer.predict(inputs, |batch| {
        values.extend(batch.to_dtype(DType::F64)?.flatten_all()?.to_vec1::<f64>()?);
        Ok(())
    })?;
    Ok((values, report))
}

#[test]
fn metrics_match_scikit_learn_at_every_batch_size() {
    let reference = Reference::load();
    let (model, inputs, targets) = (reference.model(), reference.matrix("inputs"), reference.matrix("targets"));
    let automatic = || Streamer::new(&model, CPU).loss(log_cosh);
    for streamer in [automatic().batch(1), automatic().batch(7), automatic(), automatic().batch(10_000_000)] {
        let (metrics, report) = streamer.evaluate(&inputs, &targets).unwrap();
        reference.check("scaled", &metrics);
        assert_eq!(report.samples, 101);
        let unscaled = streamer.inverse_scaling(|y| y.affine(40.0, 1e9)).evaluate(&inputs, &targets).unwrap();
        reference.check("unscaled", &unscaled.0);
    }
}

#[test]
fn ragged_chunks_are_read_lazily_and_give_the_same_metrics() {
    let reference = Reference::load();
    let (model, inputs, targets) = (reference.model(), reference.matrix("inputs"), reference.matrix("targets"));
    let (read, scored) = (Cell::new(0), Cell::new(0));
    let chunks = [1, 0, 20, 3, 1, 1, 19, 20, 20, 16].into_iter().map(|size| {
        let start = read.replace(read.get() + size);
        assert!(start - scored.get() < 7, "a chunk was read before it was needed");
        Ok((inputs.narrow(0, start, size)?, targets.narrow(0, start, size)?))
    });
    let streamer = Streamer::new(&model, CPU).batch(7).loss(|predictions, targets| {
        scored.set(scored.get() + predictions.dim(0)?);
        log_cosh(predictions, targets)
    });
    reference.check("scaled", &streamer.evaluate_chunks(chunks).unwrap().0);
}

#[test]
fn a_measured_model_stays_inside_lowered_limits_and_equals_its_small_batches() {
    let kernel = Tensor::new(&[[[0.5_f32, -1., 0.25]], [[1., 0.5, -0.5]]], CPU).unwrap();
    let model = |x: &Tensor| {
        let tokens = x.conv1d(&kernel, 1, 1, 1, 1)?.transpose(1, 2)?.contiguous()?;
        let scores = tokens.matmul(&tokens.t()?)?;
        assert!(scores.elem_count() <= 20_000);
        candle_nn::ops::softmax(&scores, 2)?.matmul(&tokens)?.mean(1)
    };
    let inputs = counting(300 * 16).sin().unwrap().reshape((300, 1, 16)).unwrap();
    let run = |batch| predictions(&Streamer::new(&model, CPU).limits(lowered()).batch(batch), &inputs).unwrap();
    let ((whole, report), (small, _)) = (run(300), run(7));
    assert_eq!(report.bound_by, Bound::Indexing { limit: 20_000, per_sample: 256 });
    assert_eq!(report.exceeded.iter().map(Bound::name).collect::<Vec<_>>(), ["grid", "indexing"]);
    assert_eq!((whole.len(), small.len()), (600, 600));
    assert!(whole.iter().zip(&small).all(|(a, b)| (a - b).abs() <= 1e-5));
}

#[test]
fn trainable_weights_are_not_charged_to_the_samples() {
    let weight = Var::ones((4, 500), DType::F32, CPU).unwrap();
    let model = |x: &Tensor| x.broadcast_as((x.dim(0)?, 4))?.contiguous()?.matmul(&(weight.as_tensor() * 2.0)?);
    let report = predictions(&Streamer::new(&model, CPU).limits(lowered()), &counting(3)).unwrap().1;
    assert_eq!(report.bound_by, Bound::Indexing { limit: 20_000, per_sample: 500 });
}

#[test]
fn a_huge_request_is_trusted_only_with_a_stated_footprint() {
    let hidden = |x: &Tensor| x.detach().repeat((1, 50))?.mean(1);
    let streamer = Streamer::new(&hidden, CPU).batch(5000);
    assert_eq!(predictions(&streamer, &counting(9)).unwrap().1.bound_by, Bound::Estimate { batch: 1024 });
    let stated = streamer.footprint(Footprint::new(208, 50));
    assert_eq!(predictions(&stated, &counting(9)).unwrap().1.bound_by, Bound::Request { batch: 5000 });
}

#[test]
fn predictions_stay_in_order_through_retries() {
    let cramped = |x: &Tensor| match x.dim(0)? > 5 && x.max_all()?.to_scalar::<f32>()? > 50.0 {
        true => candle_core::bail!("DriverError(CUDA_ERROR_OUT_OF_MEMORY, \"out of memory\")"),
        false => identity(x),
    };
    let streamer = Streamer::new(&cramped, CPU).batch(32).inverse_scaling(|y| y.affine(2.0, 1.0));
    let (values, report) = predictions(&streamer, &counting(99)).unwrap();
    assert_eq!(values, (0..99).map(|index| f64::from(2 * index + 1)).collect::<Vec<_>>());
    assert_eq!((report.batch, report.bound_by), (4, Bound::Retry { failed: 8 }));
}

#[test]
fn a_failing_sink_is_not_retried() {
    let mut calls = 0;
    let result = Streamer::new(&identity, CPU).predict(&counting(8), |_| {
        calls += 1;
        Err(Error::new(ErrorKind::OutOfMemory, "full"))
    });
    assert_eq!((result.unwrap_err().to_string().as_str(), calls), ("full", 1));
}

#[test]
fn integer_inputs_are_streamed_too() {
    let table = counting(4);
    let lookup = |ids: &Tensor| table.index_select(ids, 0);
    let ids = Tensor::new(&[3_u32, 0, 2], CPU).unwrap();
    assert_eq!(predictions(&Streamer::new(&lookup, CPU).batch(2), &ids).unwrap().0, [3.0, 0.0, 2.0]);
}

#[test]
fn a_non_finite_prediction_names_its_sample() {
    let pole = |x: &Tensor| (x - 23.0)?.recip()?.repeat((1, 3));
    let streamer = Streamer::new(&pole, CPU).batch(7);
    let evaluated = streamer.evaluate(&counting(30), &counting(30).repeat((1, 3)).unwrap()).unwrap_err();
    for error in [evaluated, predictions(&streamer, &counting(30)).unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::NonFinite);
        assert_eq!(error.to_string(), "the prediction for sample 23 (counting from 0) holds inf");
    }
}

#[test]
fn malformed_data_is_an_input_error() {
    let refused = |model: &dyn Module, chunks: &[(&Tensor, &Tensor)], words: &str| {
        let chunks = chunks.iter().map(|&(inputs, targets)| Ok((inputs.clone(), targets.clone())));
        let error = Streamer::new(model, CPU).evaluate_chunks(chunks).unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains(words), "{error}");
    };
    let (narrow, wide) = (&counting(4), &counting(4).repeat((1, 2)).unwrap());
    let scalar = &Tensor::new(1_f32, CPU).unwrap();
    refused(&identity, &[], "no samples");
    refused(&identity, &[(scalar, scalar)], "first axis");
    refused(&identity, &[(narrow, &counting(5))], "first axis");
    refused(&identity, &[(narrow, wide)], "a target has [2]");
    refused(&identity, &[(narrow, narrow), (wide, wide)], "from sample 4 on");
    refused(&identity, &[(narrow, &narrow.recip().unwrap())], "the target for sample 0");
    refused(&|x: &Tensor| x.sum_all(), &[(narrow, narrow)], "a prediction for each sample");
}
