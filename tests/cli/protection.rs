//! Models written in ordinary candle.
#![allow(clippy::disallowed_methods)]

use std::collections::HashMap;

use candle_nn::VarBuilder;
use sconce::candle::{DType, Device, Module, Tensor, Var};
use sconce::runtime::protect::{Linear, Protected};
use sconce::runtime::{ErrorKind, Precision, Rng};

use crate::harness::*;

fn random(shape: &[usize], seed: u64, device: &Device) -> Tensor {
    let mut rng = Rng::new(seed);
    Tensor::from_iter((0..shape.iter().product()).map(|_| rng.normal()), device).unwrap().reshape(shape).unwrap()
}

/// A layer's output, and the gradients of its input, weight and bias.
fn differentiate<L: Module>(device: &Device, dtype: DType, layer: impl Fn(Tensor, Tensor) -> L) -> Vec<f32> {
    let variable =
        |shape: &[usize], seed| Var::from_tensor(&random(shape, seed, device).to_dtype(dtype).unwrap()).unwrap();
    let (x, weight, bias) = (variable(&[2, 5, 24], 1), variable(&[9, 24], 2), variable(&[9], 3));
    let y = layer(weight.as_tensor().clone(), bias.as_tensor().clone()).forward(&x).unwrap();
    let gradients = y.sin().unwrap().sum_all().unwrap().backward().unwrap();
    let results = [&y, gradients.get(&x).unwrap(), gradients.get(&weight).unwrap(), gradients.get(&bias).unwrap()];
    results.iter().flat_map(|tensor| floats(&tensor.to_dtype(DType::F32).unwrap())).collect()
}

#[test]
fn the_guarded_linear_matches_candles_autograd_in_f64_whatever_is_broken() {
    let expected = differentiate(&Device::Cpu, DType::F64, |weight, bias| candle_nn::Linear::new(weight, Some(bias)));
    for (fault, tolerance, pinned) in [
        ("dtype=f32,kind=nan", 0.5, 0),
        ("dtype=bf16,kind=nan,site=head", 1e-4, 1),
        ("dtype=bf16,kind=wrong,after=0", 1e-4, 1),
    ] {
        let runtime = options(Precision::Bf16).inject_fault(fault.parse().unwrap()).open().unwrap();
        let got = differentiate(runtime.device(), DType::F32, |weight, bias| {
            Linear::new(&runtime, "head", weight, Some(bias))
        });
        assert_close(largest_difference(got, &expected), 0.0, tolerance);
        assert_eq!(runtime.report().pinned.len(), pinned);
    }
}

#[test]
fn a_wrapped_module_moves_to_f32_for_a_faulty_route_or_an_overflow() {
    // On the CPU, candle's f16 product rounds its partial sums, and with small caches that fails the probe first.
    let f16_passes = options(Precision::F16).open().unwrap().safe_target().unwrap().dtype == DType::F16;
    for (precision, fault, scale, cause) in [
        (Precision::Bf16, "dtype=f16,kind=nan", 1.0, None),
        (Precision::Bf16, "dtype=bf16,kind=wrong", 1.0, Some("wrong values")),
        (Precision::F16, "dtype=bf16,kind=nan", 1e5, Some(if f16_passes { "not finite" } else { "wrong values" })),
    ] {
        let runtime = options(precision).inject_fault(format!("{fault},route=candle").parse().unwrap()).open().unwrap();
        let (weight, x) =
            ((random(&[4, 8], 1, runtime.device()) * scale).unwrap(), random(&[3, 8], 2, runtime.device()));
        let weights =
            VarBuilder::from_tensors(HashMap::from([("weight".into(), weight.clone())]), DType::F32, runtime.device());
        let module =
            Protected::new(&runtime, "head", weights, |weights| candle_nn::linear_no_bias(8, 4, weights)).unwrap();
        let difference =
            largest_difference(floats(&module.forward(&x).unwrap()), &floats(&x.matmul(&weight.t().unwrap()).unwrap()));
        let fallbacks = runtime.report().fallbacks;
        match cause {
            None => {
                assert!(fallbacks.is_empty() && difference > 0.0 && difference < 0.1, "{fallbacks:?}, {difference}")
            }
            Some(cause) => {
                assert!(fallbacks[0].reason.contains(cause) && difference == 0.0, "{fallbacks:?}, {difference}")
            }
        }
    }
    let runtime =
        options(Precision::F16).inject_fault("dtype=all,kind=nan,route=candle".parse().unwrap()).open().unwrap();
    assert_eq!(runtime.safe_target().unwrap_err().kind(), ErrorKind::NoSafeRoute);
}

#[test]
fn a_wrapped_module_converts_the_weights_of_a_var_map_and_leaves_them_in_f32() {
    let runtime = options(Precision::Bf16).open().unwrap();
    let variables = candle_nn::VarMap::new();
    let weights = VarBuilder::from_varmap(&variables, DType::F32, runtime.device()).pp("outer");
    let module = Protected::new(&runtime, "head", weights, |weights| candle_nn::linear(8, 4, weights)).unwrap();
    let x = random(&[3, 8], 2, runtime.device());
    let check = |layer: &mut candle_nn::Linear, x: &Tensor| {
        assert_eq!(layer.weight().dtype(), DType::BF16);
        layer.forward(x)
    };
    assert_eq!(module.call(&x, check).unwrap().dims(), [3, 4]);
    assert_eq!(variables.data().lock().unwrap()["outer.weight"].dtype(), DType::F32);
}

/// Multiplies by 100, and with `remembers` adds the sum of its earlier inputs.
struct Accumulator {
    total: Option<Tensor>,
}

impl Accumulator {
    fn protected(runtime: &sconce::Runtime) -> Protected<Self> {
        let weights = VarBuilder::zeros(DType::F32, runtime.device());
        Protected::new(runtime, "sum", weights, |_| Ok(Self { total: None })).unwrap()
    }

    fn feed(&mut self, x: &Tensor, remembers: bool) -> sconce::candle::Result<Tensor> {
        let total = match &self.total {
            Some(total) if remembers => (total + x)?,
            _ => x.clone(),
        };
        self.total = Some(total.clone());
        total * 100.0
    }
}

/// A runtime, and an input whose product with 100 is finite in f32 but not in the runtime's type.
fn runtime_and_overflowing_input() -> (sconce::Runtime, f32) {
    let runtime = options(Precision::F16).open().unwrap();
    if runtime.safe_target().unwrap().dtype == DType::F16 {
        return (runtime, 1024.0);
    }
    // This rounds up in bf16, and the product then passes the largest bf16.
    (options(Precision::Bf16).open().unwrap(), 3.402e36)
}

#[test]
fn an_overflow_never_empties_a_wrapped_modules_state_in_silence() {
    let (runtime, large) = runtime_and_overflowing_input();
    let module = Accumulator::protected(&runtime);
    let feed = |value: f32| {
        let x = Tensor::new(&[value], runtime.device()).unwrap();
        module.call(&x, |module, x| module.feed(x, true)).map(|y| floats(&y)[0])
    };
    assert_eq!(feed(2.0).unwrap(), 200.0);
    for value in [large, 1.0] {
        let error = feed(value).unwrap_err();
        assert!(error.kind() == ErrorKind::NonFinite && error.to_string().contains("`reset`"), "{error}");
    }
    assert_eq!(runtime.report().pinned, ["sum"]);

    module.reset().unwrap();
    assert_eq!([feed(2.0).unwrap(), feed(large).unwrap()], [200.0, (2.0 + large) * 100.0]);
}

#[test]
fn a_wrapped_module_without_state_moves_to_f32_at_any_call() {
    let (runtime, large) = runtime_and_overflowing_input();
    let module = Accumulator::protected(&runtime);
    for value in [2.0, large, 1.0] {
        let x = Tensor::new(&[value], runtime.device()).unwrap();
        assert_eq!(floats(&module.call(&x, |module, x| module.feed(x, false)).unwrap()), [value * 100.0]);
    }
    assert_eq!(runtime.report().pinned, ["sum"]);
}

#[test]
fn a_result_that_does_not_fit_the_callers_type_is_an_error() {
    let runtime = options(Precision::F32).open().unwrap();
    let full = |value: f32, dtype| Tensor::full(value, (1, 1), runtime.device()).unwrap().to_dtype(dtype).unwrap();
    let layer = |weight, bias: Option<f32>| {
        let bias = bias.map(|bias| full(bias, DType::F32).flatten_all().unwrap());
        Linear::new(&runtime, "head", full(weight, DType::F32), bias)
    };
    let small = Var::from_tensor(&full(1e-3, DType::F16)).unwrap();
    let wrapped = Accumulator::protected(&runtime).call(&full(1e3, DType::F16), |module, x| module.feed(x, false));
    let errors = [
        wrapped.unwrap_err(),
        layer(1e3, None).forward(&full(1e3, DType::F16)).unwrap_err().into(),
        layer(1.0, Some(1e5)).forward(&full(1.0, DType::F16)).unwrap_err().into(),
        layer(1.0, Some(f32::NAN)).forward(&full(1.0, DType::F32)).unwrap_err().into(),
        layer(1e5, None).forward(&small).unwrap().backward().unwrap_err().into(),
    ];
    assert!(errors.iter().all(|error| error.kind() == ErrorKind::NonFinite), "{errors:?}");
}

#[test]
fn two_runtimes_in_a_process_share_nothing() {
    let healthy = options(Precision::Bf16).open().unwrap();
    let broken = options(Precision::Bf16).inject_fault("dtype=bf16,kind=nan".parse().unwrap()).open().unwrap();
    assert_eq!((healthy.precision(), broken.precision()), (Precision::Bf16, Precision::F32));
    assert_eq!((healthy.report().fallbacks.len(), broken.report().fallbacks.len()), (0, 1));
}

#[test]
fn a_late_fault_fires_in_a_wrapped_module_and_only_a_check_sees_a_silent_one() {
    // The calls that come back halved, and what the fallback says.
    for (kind, check_every, spoiled, reason) in [
        ("wrong", 0, &[2, 3, 4, 5][..], None),
        ("wrong", 4, &[3][..], Some("50% off")),
        ("wrong", 1, &[][..], Some("50% off")),
        ("nan", 0, &[][..], Some("not finite")),
        ("error", 0, &[][..], Some("an injected error")),
    ] {
        // `after` counts the check of the first call too.
        let after = if check_every == 4 { 4 } else { 2 };
        let fault = format!("dtype=bf16,kind={kind},after={after}").parse().unwrap();
        let runtime = options(Precision::Bf16).inject_fault(fault).open().unwrap();
        let module = Accumulator::protected(&runtime).check_every(check_every);
        let x = Tensor::new(&[2f32], runtime.device()).unwrap();
        for call in 0..6 {
            let y = floats(&module.call(&x, |module, x| module.feed(x, false)).unwrap());
            assert_eq!(y, [if spoiled.contains(&call) { 100.0 } else { 200.0 }], "{kind}, call {call}");
        }
        let fallbacks = runtime.report().fallbacks;
        assert_eq!(fallbacks.len(), reason.iter().len());
        assert!(reason.is_none_or(|reason| fallbacks[0].reason.contains(reason)), "{fallbacks:?}");
        let dtype = if reason.is_some() { DType::F32 } else { DType::BF16 };
        assert_eq!(module.target().dtype, dtype);
        assert_eq!(module.with_module(|module| module.total.take()).unwrap().dtype(), dtype);
    }
}
