use candle_core::{DType, Device, Tensor};

use super::AttentionShape;
use super::cpu::Head;
use crate::ops::columns::Sink;
use crate::ops::columns::reference::column_sums;
use crate::ops::gemm::FaultFlag;
use crate::ops::softmax::reference::KnownMask;
use crate::suite::{Size, Trial};
use crate::{Backend, Precision, Result};

/// The output, and the gradient of `qkv` if `backward` has the output as it was stored, and its gradient.
fn attention(
    shape: AttentionShape,
    mask: &KnownMask,
    qkv: &[f64],
    backward: Option<[&[f64]; 2]>,
) -> (Vec<f64>, Vec<f64>) {
    let (width, scale) = (shape.head_dim, 1.0 / (shape.head_dim as f64).sqrt());
    let dot = |a: &[f64], b: &[f64]| a[..width].iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let add = |sums: &mut [f64], weight: f64, row: &[f64]| {
        sums[..width].iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value)
    };
    let (mut output, mut result) = (vec![0.0; qkv.len() / 3], vec![0.0; qkv.len()]);
    for head in (0..shape.batch * shape.heads).map(|index| Head { shape, index }) {
        let tokens: Vec<[usize; 3]> =
            (0..shape.tokens).map(|token| [0, 1, 2].map(|part| head.offset(3, part, token))).collect();
        for (token, &[query, ..]) in tokens.iter().enumerate() {
            let own = head.offset(1, 0, token);
            let scores: Vec<f64> = tokens.iter().map(|&[_, key, _]| scale * dot(&qkv[query..], &qkv[key..])).collect();
            let weights = mask.softmax(head.sequence(), token, &scores);
            tokens
                .iter()
                .zip(&weights)
                .for_each(|(&[.., value], weight)| add(&mut output[own..], *weight, &qkv[value..]));
            let Some([stored, gradient]) = backward else { continue };
            // The weighted mean of the weights' gradients. With few keys, the output's rounding matters to it.
            let mean = dot(&gradient[own..], &stored[own..]);
            for (&[_, key, value], weight) in tokens.iter().zip(&weights) {
                let grad = weight * (dot(&gradient[own..], &qkv[value..]) - mean);
                add(&mut result[query..], scale * grad, &qkv[key..]);
                add(&mut result[key..], scale * grad, &qkv[query..]);
                add(&mut result[value..], *weight, &gradient[own..]);
            }
        }
    }
    (output, result)
}

/// Random operands, with the exact values of `qkv` and of the output's gradient.
struct Case {
    shape: AttentionShape,
    qkv: Tensor,
    inputs: Vec<f64>,
    grads: Vec<f64>,
    known: KnownMask,
}

impl Case {
    fn draw(trial: &mut Trial, shape: AttentionShape) -> Result<Self> {
        let (qkv, inputs) = trial.normal((shape.rows(), 3 * shape.width()), shape.precision, 0.0, 1.0)?;
        let (_, grads) = trial.normal((shape.rows(), shape.width()), shape.precision, 0.0, 1.0)?;
        let known = KnownMask::draw(trial, [shape.batch, shape.tokens], shape.causal, shape.padded)?;
        Ok(Self { shape, qkv, inputs, grads, known })
    }

    /// Gives every query's terms one size. The first of a causal sequence sees few keys, and the mere rounding of its
    /// large weights would exceed a tolerance that goes by the typical result, at about one length in thirty.
    fn with_even_terms(mut self) -> Self {
        let AttentionShape { tokens, precision, .. } = self.shape;
        for (row, grads) in self.grads.chunks_mut(self.shape.width()).enumerate() {
            let seen = (0..tokens).filter(|key| self.known.sees(row / tokens, row % tokens, *key)).count();
            let factor = (seen.max(1) as f32 / tokens as f32).sqrt();
            grads.iter_mut().for_each(|grad| *grad = precision.round(*grad as f32 * factor).into());
        }
        self
    }
}

fn compare(trial: &mut Trial, case: Case, backward: bool, tamper: &dyn Fn(&Tensor) -> Result<()>) -> Result<()> {
    let Case { shape, qkv, inputs, grads, known } = case;
    let values = grads.iter().map(|grad| *grad as f32).collect();
    let gradient = trial.backend.upload(values, (shape.rows(), shape.width()), shape.precision)?;
    // The kernels round the probabilities and the score gradients to the 16-bit type. TF32, which cuts the operands of
    // both too, is held to what bf16 is.
    let slack = 8.0 * (shape.precision.roundoff() + 4.0 * trial.backend.fused_operand_error(shape.precision)) + 2e-5;
    let (backend, seed) = (trial.backend.clone(), trial.rng.bits());
    let (attended, flag) = (backend.attention(&qkv, shape, &known.mask)?, FaultFlag::new(&backend)?);
    tamper(&attended.output)?;
    let stored: Vec<f64> = backend.download(&attended.output)?.into_iter().map(f64::from).collect();
    let (output, result) = attention(shape, &known, &inputs, backward.then_some([&stored, &grads]));
    trial.expect_within("attention", &attended.output, &output, slack)?;
    backend.spot_check_attention(&attended, None, seed, &flag, 0)?;
    let got = if backward {
        let (got, sums) = backend.attention_backward(&attended, &gradient)?;
        let width = 3 * shape.width();
        let (tensor, mut expected) = trial.normal(width, Precision::F32, 0.0, 1.0)?;
        let rounded = got.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?;
        expected.iter_mut().zip(column_sums(&rounded, width)).for_each(|(total, sum)| *total += sum);
        backend.attention_bias_gradient(&sums, &Sink { tensor: tensor.clone(), accumulate: true })?;
        trial.expect("attention bias gradient", &tensor, &expected)?;
        got
    } else {
        attended.output.clone()
    };
    let gradients = backward.then_some([&gradient, &got]);
    if backward {
        tamper(&got)?;
        trial.expect_within("attention gradient", &got, &result, slack)?;
        backend.spot_check_attention(&attended, gradients, seed, &flag, 0)?;
    }
    trial.require(flag.read(&backend)?.is_none(), "the spot check rejects right attention")?;
    backend.scale(&got, f32::NAN)?;
    backend.spot_check_attention(&attended, gradients, seed, &flag, 0)?;
    trial.require(shape.batch == 0 || flag.read(&backend)?.is_some(), "the spot check accepts wrong attention")
}

/// Checks fused attention at `shape` against f64, after `tamper` has had each result. Returns the worst error as a share
/// of its tolerance, or an error if that is not at most 1.
pub fn probe_attention(
    backend: &Backend,
    shape: AttentionShape,
    backward: bool,
    seed: u64,
    tamper: &dyn Fn(&Tensor) -> Result<()>,
) -> Result<f64> {
    let mut trial = Trial::new(backend, shape.precision, Size::RAGGED, seed);
    let case = Case::draw(&mut trial, shape)?;
    let case = if shape.causal { case.with_even_terms() } else { case };
    compare(&mut trial, case, backward, tamper).map(|()| trial.worst)
}

pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let short = [8, 32, 64, 72, 128].map(|head_dim| (trial.rows.max(1), head_dim));
    // On Hopper, only the first of the long cases stays in shared memory.
    let sizes: &[_] = if trial.rows > 200 { &[(257, 72), (385, 72), (344, 64), (384, 32)] } else { &short };
    let mut cases = Vec::new();
    for (index, size) in sizes.iter().enumerate() {
        let masked = [(true, true), (true, false), (false, true)][index % 3];
        cases.extend([(*size, (false, false)), (*size, masked)]);
    }
    if trial.rows > 200 {
        // Hopper's gradient by teams of one, two and three blocks, the second with a tile left over.
        cases.extend([(161, 64), (523, 72), (600, 64)].map(|size| (size, (false, false))));
    }
    for ((tokens, head_dim), (causal, padded)) in cases {
        let batch = trial.rows.min(2);
        let shape = AttentionShape { batch, tokens, heads: 2, head_dim, precision: trial.precision, causal, padded };
        if trial.backend.fuses_attention(&shape) {
            let case = Case::draw(trial, shape)?;
            compare(trial, case, true, &|_| Ok(()))?;
        }
    }
    Ok(())
}
