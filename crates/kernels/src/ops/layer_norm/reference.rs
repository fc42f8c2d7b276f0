use super::{LayerNorm, LayerNormBackward};
use crate::Precision::F32;
use crate::Result;
use crate::ops::columns::reference::{column_sums, fresh_sink};
use crate::suite::Trial;

const EPSILON: f32 = 1e-2;

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

/// Each value normalised, and each row's reciprocal standard deviation.
fn normalise(values: &[f64], width: usize, centred: bool) -> (Vec<f64>, Vec<f64>) {
    let (mut normalised, mut inverses) = (Vec::new(), Vec::new());
    for row in values.chunks(width) {
        let centre = if centred { mean(row.iter().copied()) } else { 0.0 };
        let inverse = 1.0 / (mean(row.iter().map(|x| (x - centre).powi(2))) + f64::from(EPSILON)).sqrt();
        normalised.extend(row.iter().map(|x| (x - centre) * inverse));
        inverses.push(inverse);
    }
    (normalised, inverses)
}

pub(crate) fn check(trial: &mut Trial, centred: bool) -> Result<()> {
    let (shape, width, precision) = ((trial.rows, trial.width), trial.width, trial.precision);
    let (stream, streams) = trial.normal(shape, F32, 1.0, 1.0)?;
    let (branch, branches) = trial.normal(shape, precision, 0.0, 1.0)?;
    let (scale, scales) = trial.normal(width, F32, 1.0, 0.2)?;
    let (weight, weights) = trial.normal(width, F32, 1.0, 0.2)?;
    let (bias, biases) = trial.normal(width, F32, 0.0, 0.5)?;
    let all = 0..streams.len();

    let bare = LayerNorm {
        stream: &stream,
        branch: None,
        branch_scale: None,
        weight: None,
        bias: None,
        epsilon: EPSILON,
        centred,
        output: precision,
    };
    trial.expect("bare norm", &trial.backend.layer_norm(bare)?.0, &normalise(&streams, width, centred).0)?;

    let full = LayerNorm {
        branch: Some(&branch),
        branch_scale: Some(&scale),
        weight: Some(&weight),
        bias: Some(&bias),
        ..bare
    };
    let (output, saved) = trial.backend.layer_norm(full)?;
    let sums: Vec<f64> = all.clone().map(|i| streams[i] + branches[i] * scales[i % width]).collect();
    let (x, inverses) = normalise(&sums, width, centred);
    trial.expect("stream", &saved.stream, &sums)?;
    trial.expect(
        "norm",
        &output,
        &all.clone().map(|i| x[i] * weights[i % width] + biases[i % width]).collect::<Vec<_>>(),
    )?;

    let (gradient, dy) = trial.normal(shape, precision, 0.5, 1.0)?;
    let (bypass, passed) = trial.normal(shape, F32, 0.5, 1.0)?;
    let (weight_sink, bias_sink, branch_sink) = (fresh_sink(trial)?, fresh_sink(trial)?, fresh_sink(trial)?);
    let (wide, narrow) = trial.backend.layer_norm_backward(LayerNormBackward {
        gradient: &gradient,
        stream_gradient: Some(&bypass),
        saved: &saved,
        weight: &weight,
        branch: precision,
        weight_sink: Some(&weight_sink),
        bias_sink: Some(&bias_sink),
        branch_bias_sink: Some(&branch_sink),
    })?;
    let scaled = |i: usize| dy[i] * weights[i % width];
    let mut dx = Vec::new();
    for (row, inverse) in inverses.iter().enumerate() {
        let row = row * width..(row + 1) * width;
        let offset = if centred { mean(row.clone().map(scaled)) } else { 0.0 };
        let tilt = mean(row.clone().map(|i| scaled(i) * x[i]));
        dx.extend(row.map(|i| (scaled(i) - offset - x[i] * tilt) * inverse + passed[i]));
    }
    trial.expect("stream gradient", &wide, &dx)?;
    trial.expect("branch gradient", &narrow, &dx)?;
    trial.expect(
        "weight gradient",
        &weight_sink.tensor,
        &column_sums(&all.map(|i| dy[i] * x[i]).collect::<Vec<_>>(), width),
    )?;
    trial.expect("bias gradient", &bias_sink.tensor, &column_sums(&dy, width))?;
    trial.expect("branch bias gradient", &branch_sink.tensor, &column_sums(&dx, width))
}
