//! The guarded layers, against PyTorch's outputs and gradients from `tests/reference/layers.py`.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use candle_nn::{Optimizer, SGD, VarBuilder};
use sconce::candle::{self, D, DType, Device, Module, Tensor, Var};
use sconce::nn::{self, Conv1dConfig, Conv2dConfig, Mask, Ops, Variables};
use sconce::runtime::weights::WeightFile;
use sconce::runtime::{AttentionMode, Precision};
use sconce::{Error, ErrorKind, Runtime};

use crate::harness::*;

fn padding(keys: &Tensor, axis: usize) -> candle::Result<Tensor> {
    let tokens = keys.dim(axis)?;
    let keep = (0..tokens).map(|token| token >= tokens / 3).chain((0..tokens).map(|token| token < tokens - tokens / 4));
    Tensor::from_iter(keep.map(u8::from), keys.device())?.reshape((2, tokens))
}

fn forward(case: &str, weights: VarBuilder, input: impl Fn(&str) -> Tensor) -> candle::Result<Tensor> {
    let ops = Ops::new(weights.clone())?;
    let attention = |mask: Mask| ops.attention(&input("x"), &input("k"), &input("v"), &mask);
    let layer: Box<dyn Module> = match case {
        "linear" => Box::new(nn::linear(37, 19, weights)?),
        "matmul" => return ops.matmul(&input("x"), &input("b")),
        "matmul_transposed" => return ops.matmul(&input("x").t()?, &input("b").t()?),
        "conv1d" => {
            let config = Conv1dConfig { stride: 2, padding: 3, dilation: 2, ..Default::default() };
            Box::new(nn::conv1d(5, 7, 4, config, weights)?)
        }
        "conv1d_depthwise" => {
            Box::new(nn::conv1d_no_bias(6, 6, 3, Conv1dConfig { groups: 6, ..Default::default() }, weights)?)
        }
        "conv2d" => {
            Box::new(nn::conv2d(3, 5, 3, Conv2dConfig { stride: 2, padding: 1, ..Default::default() }, weights)?)
        }
        "conv2d_grouped" => {
            let config = Conv2dConfig { padding: 2, dilation: 3, groups: 2, ..Default::default() };
            Box::new(nn::conv2d(4, 6, 2, config, weights)?)
        }
        "attention" => return attention(Mask::default()),
        "attention_causal" => return attention(Mask::causal()),
        "attention_padded" => return attention(Mask::default().with_padding(&padding(&input("k"), 2)?)),
        "attention_causal_padded" | "attention_odd_heads" | "attention_across" => {
            return attention(Mask::causal().with_padding(&padding(&input("k"), 2)?));
        }
        "self_attention" => Box::new(nn::self_attention(16, 2, weights)?),
        "self_attention_masked" => {
            let mask = Mask::causal().with_padding(&padding(&input("x"), 1)?);
            return nn::self_attention(16, 2, weights)?.forward_masked(&input("x"), &mask);
        }
        "mlp" => Box::new(nn::mlp(16, 40, weights)?),
        "residual_attention" => {
            let norm = nn::layer_norm(16, 1e-5, weights.pp("norm"))?;
            let mask = Mask::causal().with_padding(&padding(&input("x"), 1)?);
            return nn::self_attention(16, 2, weights)?.forward_residual(&input("x"), &norm, &mask);
        }
        "residual_mlp" => {
            let norm = nn::rms_norm(16, 1e-5, weights.pp("norm"))?;
            return nn::mlp(16, 40, weights)?.forward_residual(&input("x"), &norm);
        }
        "layer_norm" => Box::new(nn::layer_norm(37, 1e-5, weights)?),
        "layer_norm_wide" => Box::new(nn::layer_norm_no_bias(1027, 1e-5, weights)?),
        "rms_norm" => Box::new(nn::rms_norm(44, 1e-5, weights)?),
        "softmax" => return ops.softmax(&input("x"), 1),
        "gelu" => return ops.gelu(&input("x")),
        "gelu_erf" => return ops.gelu_erf(&input("x")),
        "embedding" => {
            let ids = Tensor::new(&[[3i64, 0, 3, 10, 7], [3, 3, 1, 10, 0]], weights.device())?;
            return nn::embedding(11, 13, weights)?.forward(&ids);
        }
        _ => panic!("the reference has a case `{case}` that is not tested"),
    };
    layer.forward(&input("x"))
}

/// Holds every case's output and gradients to an error of `tolerance`, as a share of PyTorch's largest value.
fn compare_all(runtime: &Runtime, tolerance: f64) {
    let file = WeightFile::open(fixture("nn/layers.safetensors")).unwrap();
    let load = |name: &str| {
        file.load(name, &Device::Cpu).unwrap().to_dtype(DType::F32).unwrap().to_device(runtime.device()).unwrap()
    };
    let names = || file.tensors().iter().map(|tensor| tensor.name.as_str());
    let cases: Vec<&str> = names().filter_map(|name| name.strip_suffix(".output")).collect();
    assert_eq!(cases.len(), 25);
    for case in cases {
        let variables = Variables::new(runtime, 0);
        let inputs: Vec<&str> = names().filter_map(|name| name.strip_prefix(&format!("{case}.input."))).collect();
        for name in &inputs {
            let variable = Var::from_tensor(&load(&format!("{case}.input.{name}"))).unwrap();
            variables.var_map().data().lock().unwrap().insert(format!("{case}.{name}"), variable);
        }
        let input =
            |name: &str| variables.var_map().data().lock().unwrap()[&format!("{case}.{name}")].as_tensor().clone();
        let output = forward(case, variables.builder().pp(case), input).unwrap();
        let gradients = (&output * load(&format!("{case}.upstream"))).unwrap().sum_all().unwrap().backward().unwrap();
        let of_inputs = inputs.iter().map(|name| (format!("grad.{name}"), gradients.get(&input(name)).unwrap()));
        for (name, got) in of_inputs.chain([("output".into(), &output)]) {
            let expected = load(&format!("{case}.{name}"));
            assert_eq!(got.dims(), expected.dims(), "{case}.{name}");
            let expected = floats(&expected);
            let largest = expected.iter().fold(0f32, |largest, value| largest.max(value.abs()));
            let error = largest_difference(floats(got), &expected) / f64::from(largest);
            assert!(error <= tolerance, "{case}.{name} in {} is off by {error:e}", runtime.precision());
        }
    }
}

#[test]
fn every_layer_matches_pytorch_in_every_type_fused_or_not() {
    for (precision, tolerance) in [(Precision::F32, 1e-5), (Precision::Bf16, 2e-2), (Precision::F16, 3e-3)] {
        for attention in [AttentionMode::Fused, AttentionMode::Eager] {
            let runtime = options(precision).attention(attention).strict(true).open().unwrap();
            compare_all(&runtime, tolerance);
        }
    }
}

#[test]
fn every_product_in_every_layer_steps_around_a_fault() {
    for fault in ["kind=wrong,site=*", "kind=wrong,after=0", "kind=nan,after=0", "kind=error,after=0"] {
        let runtime =
            options(Precision::Bf16).inject_fault(format!("dtype=bf16,{fault}").parse().unwrap()).open().unwrap();
        // A GPU steps down to TF32, which has the digits of f16.
        compare_all(&runtime, if runtime.device().is_cpu() { 1e-5 } else { 3e-3 });
        let pinned = runtime.report().pinned;
        for path in
            ["linear", "matmul", "conv1d", "conv2d_grouped", "attention_across", "self_attention.core", "mlp.fc2"]
        {
            assert!(pinned.iter().any(|pinned| pinned == path), "{fault}: {path} is not among {pinned:?}");
        }
    }
}

#[test]
fn batches_past_the_grids_limit_are_split() {
    let runtime = options(Precision::F32).attention(AttentionMode::Eager).open().unwrap();
    let ops = Ops::new(Variables::new(&runtime, 0).builder().pp("many")).unwrap();
    let counting = Tensor::arange(0f32, 70_000.0, runtime.device()).unwrap().reshape(((), 1, 1, 1)).unwrap();
    let twos = Tensor::full(2f32, (1, 1), runtime.device()).unwrap();
    let doubled: Vec<f32> = (0..70_000).map(|index| 2.0 * index as f32).collect();
    assert_eq!(floats(&ops.matmul(&counting, &twos).unwrap()), doubled);
    // A lone key gets all the weight.
    assert_eq!(floats(&ops.attention(&counting, &counting, &counting, &Mask::default()).unwrap()), floats(&counting));
}

#[test]
fn a_long_causal_sequence_is_not_taken_for_a_faulty_kernel() {
    let runtime = options(Precision::Bf16).strict(true).open().unwrap();
    let ops = Ops::new(Variables::new(&runtime, 0).builder().pp("long")).unwrap();
    // At this length a GPU's rounding of the first queries' weights comes closest to a probe's tolerance.
    let ones = Var::from_tensor(&Tensor::ones((1, 2, 411, 32), DType::F32, runtime.device()).unwrap()).unwrap();
    let output = ops.attention(&ones, &ones, &ones, &Mask::causal()).unwrap();
    let gradients = output.sum_all().unwrap().backward().unwrap();
    // Equal values leave the scores no gradient, and each query's weights add up to 1.
    let of_values = floats(gradients.get(&ones).unwrap());
    assert_close(of_values.iter().sum::<f32>().into(), of_values.len() as f64, 0.01 * of_values.len() as f64);
}

#[test]
fn what_does_not_fit_a_layer_is_refused_with_its_path() {
    let runtime = options(Precision::F32).open().unwrap();
    let variables = Variables::new(&runtime, 0);
    let at = |path: &str| variables.builder().pp("net").pp(path);
    let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, runtime.device()).unwrap();
    let ops = Ops::new(at("ops")).unwrap();
    let conv = nn::conv1d(2, 2, 5, Default::default(), at("conv")).unwrap();
    let table = nn::embedding(4, 2, at("table")).unwrap();
    let head = ones(&[1, 1, 3, 2]);
    let unbound = VarBuilder::zeros(DType::F32, runtime.device()).pp("net.head");
    for (outcome, words) in [
        (nn::linear(2, 2, unbound).map(drop), "nn::bind"),
        (nn::self_attention(6, 4, at("attn")).map(drop), "4 heads"),
        (nn::conv2d(3, 4, 1, Conv2dConfig { groups: 0, ..Default::default() }, at("wide")).map(drop), "0 groups"),
        (conv.forward(&ones(&[1, 2, 4])).map(drop), "spans 5"),
        (conv.forward(&ones(&[1, 3, 9])).map(drop), "[batch, 2, length]"),
        (table.forward(&Tensor::new(&[0u32, 4], runtime.device()).unwrap()).map(drop), "no id 4"),
        (table.forward(&Tensor::new(&[-1i64], runtime.device()).unwrap()).map(drop), "no id -1"),
        (table.forward(&ones(&[2])).map(drop), "integer"),
        (ops.matmul(&ones(&[2, 3, 4]), &ones(&[3, 4, 5])).map(drop), "cannot multiply"),
        (ops.matmul(&ones(&[3]), &ones(&[3, 3])).map(drop), "cannot multiply"),
        (ops.attention(&head, &head, &ones(&[1, 1, 4, 2]), &Mask::default()).map(drop), "head_dim"),
        (ops.attention(&head, &head, &head, &Mask::default().with_padding(&ones(&[3]))).map(drop), "[1, 3]"),
        (ops.softmax(&head.to_dtype(DType::F64).unwrap(), D::Minus1).map(drop), "f64"),
        (nn::layer_norm(4, 1e-5, at("norm")).unwrap().forward(&head).map(drop), "4 input features"),
    ] {
        let error = Error::from(outcome.unwrap_err());
        let message = error.to_string();
        assert!(error.kind() == ErrorKind::Input && message.contains("net.") && message.contains(words), "{message}");
    }
}

#[test]
fn a_stock_layer_that_cuts_the_gradient_is_named_unless_what_it_cuts_is_frozen() {
    let runtime = options(Precision::F32).open().unwrap();
    let variables = Variables::new(&runtime, 0);
    let first = nn::linear(4, 4, variables.builder().pp("first")).unwrap();
    #[expect(clippy::disallowed_methods, reason = "this is the mistake under test")]
    let norm = candle_nn::layer_norm(4, 1e-5, variables.builder().pp("norm")).unwrap();
    let last = nn::linear(4, 1, variables.builder().pp("last")).unwrap();
    let x = Tensor::ones((3, 4), DType::F32, runtime.device()).unwrap();
    let backward = || runtime.guard().backward(&variables, || x.apply(&first)?.apply(&norm)?.apply(&last)?.mean_all());

    let message = backward().unwrap_err().to_string();
    assert!(
        message.contains("first.bias, first.weight, norm.bias, norm.weight.") && message.contains("`LayerNorm`"),
        "{message}"
    );
    assert!(variables.freeze("frist").unwrap_err().to_string().contains("matches no variable"));
    variables.freeze("first").and(variables.freeze("norm.*")).unwrap();
    assert!(backward().unwrap().1.get(last.weight()).is_some());
}

#[test]
fn a_redone_pass_leads_to_one_update() {
    let weight_after = |fault: &str| {
        let runtime = options(Precision::Bf16).inject_fault(fault.parse().unwrap()).open().unwrap();
        let variables = Variables::new(&runtime, 0);
        let layer = nn::linear_no_bias(1, 1, variables.builder().pp("line")).unwrap();
        let x = Tensor::ones((1, 1), DType::F32, runtime.device()).unwrap();
        let (before, passes) = (floats(layer.weight())[0], Cell::new(0));
        let loss = || {
            passes.set(passes.get() + 1);
            layer.forward(&x)?.sum_all()
        };
        let (_, gradients) = runtime.guard().backward(&variables, loss).unwrap();
        SGD::new(variables.var_map().all_vars(), 0.25).unwrap().step(&gradients).unwrap();
        (f64::from(before - floats(layer.weight())[0]), passes.get())
    };
    let [(healthy, once), (faulty, several)] =
        ["dtype=f16,kind=nan", "dtype=bf16,kind=wrong,after=1"].map(weight_after);
    assert!(once == 1 && several > 1);
    assert_close(healthy, 0.25, 1e-6);
    assert_close(faulty, 0.25, 1e-6);
}

#[test]
fn a_fault_after_unchecked_passes_says_how_many_are_in_doubt() {
    let notices = Arc::new(Mutex::new(String::new()));
    let sink = notices.clone();
    let options = options(Precision::Bf16).inject_fault("dtype=bf16,kind=wrong,after=2".parse().unwrap());
    let runtime = options.on_notice(move |notice| sink.lock().unwrap().push_str(notice)).open().unwrap();
    let layer = nn::linear(8, 8, Variables::new(&runtime, 0).builder().pp("head")).unwrap();
    let x = Tensor::ones((4, 8), DType::F32, runtime.device()).unwrap();
    for checked in [false, true, false, false, false, true] {
        runtime.guard().spot_check(checked).run(|| Ok(layer.forward(&x)?)).unwrap();
    }
    let notices = notices.lock().unwrap();
    assert!(notices.contains("the 3 passes before this fault had no spot checks"), "{notices}");
}

#[test]
fn first_values_follow_from_the_seed_and_the_name_and_no_grad_keeps_no_graph() {
    let runtime = options(Precision::F32).open().unwrap();
    let layer = |seed, path| nn::linear(200, 50, Variables::new(&runtime, seed).builder().pp(path)).unwrap();
    let [first, again, renamed, reseeded] =
        [(0, "a"), (0, "a"), (0, "b"), (1, "a")].map(|(seed, path)| floats(layer(seed, path).weight()));
    assert!(first == again && first != renamed && first != reseeded);
    // Kaiming's variance is 2 / fan_in.
    assert_close(first.iter().map(|value| f64::from(value * value)).sum::<f64>() / 10_000.0, 0.01, 5e-4);

    let (layer, x) = (layer(0, "a"), Tensor::ones(200, DType::F32, runtime.device()).unwrap());
    assert!(!nn::no_grad(|| layer.forward(&x)).unwrap().track_op() && layer.forward(&x).unwrap().track_op());
}
