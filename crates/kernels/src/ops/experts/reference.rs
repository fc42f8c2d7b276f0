use candle_core::Tensor;
use rayon::prelude::*;

use super::{GroupedProduct, GroupedShape, Routes, Routing, Stack};
use crate::ops::matrix::Format;
use crate::ops::matrix::reference::random;
use crate::ops::project::{ProjectionShape, tallest_tile};
use crate::suite::{Size, Trial};
use crate::{Backend, Precision, Result};

fn download(backend: &Backend, indices: &Tensor) -> Result<Vec<usize>> {
    let indices = backend.to_host(indices)?.flatten_all()?.to_vec1::<u32>()?;
    Ok(indices.into_iter().map(|index| index as usize).collect())
}

/// Whether the tiles hold every visit once, under its own expert.
fn covers_its_visits(backend: &Backend, routes: &Routes) -> Result<bool> {
    let (choices, order) = (download(backend, &routes.choices)?, download(backend, &routes.order)?);
    let mut covered = Vec::new();
    for &[expert, first, count] in download(backend, &routes.tiles)?.as_chunks().0 {
        let Some(visits) = order.get(first..first + count).filter(|_| count <= routes.height) else { return Ok(false) };
        covered.extend(visits.iter().map(|&visit| (visit, expert)));
    }
    covered.sort_unstable();
    Ok(covered.into_iter().eq(choices.into_iter().enumerate()))
}

pub(crate) fn check_routing(trial: &mut Trial) -> Result<()> {
    let (backend, tokens, experts, width) = (trial.backend.clone(), trial.rows, trial.width, 24);
    if tokens == 0 || !backend.routes_experts() {
        return Ok(());
    }
    for (top, renormalise) in [(8.min(experts), true), (35.min(experts), false)] {
        // In bf16, so that there are ties.
        let (logits, values) = trial.normal((tokens, experts), Precision::Bf16, 0.0, 2.0)?;
        let routing = Routing { top, renormalise, precision: trial.precision };
        let routes = backend.route(&backend.cast(&logits, Precision::F32)?, routing)?;
        let (mut choices, mut shares) = (Vec::new(), Vec::new());
        for logits in values.chunks(experts) {
            let mut ranked: Vec<usize> = (0..experts).collect();
            ranked.sort_by(|a, b| logits[*b].total_cmp(&logits[*a]));
            let total: f64 = ranked[..if renormalise { top } else { experts }].iter().map(|e| logits[*e].exp()).sum();
            shares.extend(ranked[..top].iter().map(|expert| logits[*expert].exp() / total));
            choices.extend_from_slice(&ranked[..top]);
        }
        trial.require(download(&backend, &routes.choices)? == choices, "the wrong experts are chosen")?;
        trial.require(covers_its_visits(&backend, &routes)?, "the tiles do not hold each visit once")?;
        trial.expect("shares", &routes.shares, &shares)?;

        let (residual, mut sums) = trial.normal((tokens, width), Precision::F32, 0.0, 1.0)?;
        let (outputs, added) = trial.normal((tokens * top, width), Precision::F32, 0.0, 1.0)?;
        for (index, value) in added.iter().enumerate() {
            sums[index / width / top * width + index % width] += shares[index / width] * value;
        }
        trial.expect("mixed outputs", &backend.mix_experts(&residual, &outputs, &routes)?, &sums)?;
    }
    let spoilt = backend.upload(vec![1.0, f32::NEG_INFINITY, 0.0, f32::NAN, 2.0, 0.0], (2, 3), Precision::F32)?;
    let routes = backend.route(&spoilt, Routing { top: 2, renormalise: true, precision: trial.precision })?;
    let shows = backend.download(&routes.shares)?.iter().all(|share| share.is_nan());
    trial.require(shows && covers_its_visits(&backend, &routes)?, "a logit that is not finite goes unnoticed")
}

fn compare(trial: &mut Trial, shape: GroupedShape, tamper: &dyn Fn(&Tensor) -> Result<()>) -> Result<()> {
    const EXPERTS: usize = 5;
    const TOP: usize = 2;
    let ProjectionShape { n, k, format, precision, tf32, .. } = shape.each;
    let (backend, tokens) = (trial.backend.clone(), shape.height + 3);
    // Every token visits the last expert, which takes more than one tile, and none visits the second.
    let bias = [0.0, -99.0, 0.0, 0.0, 99.0];
    let logits = (0..tokens * EXPERTS).map(|index| trial.rng.normal() + bias[index % EXPERTS]).collect();
    let logits = backend.upload(logits, (tokens, EXPERTS), Precision::F32)?;
    let routes = backend.route_in_tiles(&logits, Routing { top: TOP, renormalise: true, precision }, shape.height)?;
    let choices = download(&backend, &routes.choices)?;
    let fan_out = if shape.fans_out { TOP } else { 1 };
    let (x, inputs) = trial.normal((choices.len() / fan_out, k), precision, 0.0, 1.5)?;

    let mut layer = || -> Result<(Option<Stack>, Vec<f64>)> {
        let experts = (0..EXPERTS).map(|_| random(format, [n, k], 1.0 / (k as f32).sqrt(), &mut trial.rng));
        let (hosts, values): (Vec<_>, Vec<_>) = experts.collect::<Result<Vec<_>>>()?.into_iter().unzip();
        let mut products = Vec::new();
        for (visit, &expert) in choices.iter().enumerate() {
            let dot = |row: &[f64]| row.iter().zip(&inputs[visit / fan_out * k..]).map(|(w, x)| w * x).sum::<f64>();
            products.extend(values[expert].chunks(k).map(dot).collect::<Vec<_>>().into_iter().cycle().take(n));
        }
        Ok((backend.stack(backend.place_each(hosts)?), products))
    };
    let (weights, mut expected) = layer()?;
    let up = shape.each.gated.then(layer).transpose()?;
    for (value, up) in expected.iter_mut().zip(up.iter().flat_map(|(_, ups)| ups)) {
        *value = *value / (1.0 + (-*value).exp()) * up;
    }

    let y = backend.output((choices.len(), n), shape.each.output)?;
    let kept = backend.output((1 + usize::from(shape.each.gated), choices.len(), n), Precision::F32)?;
    let weights = weights.as_ref().ok_or_else(|| crate::Error::failed("the experts were placed apart"))?;
    let up = up.as_ref().and_then(|(up, _)| up.as_ref());
    let product = GroupedProduct { x: &x, routes: &routes, weights, up, y: &y, products: Some(&kept), precision, tf32 };
    backend.project_grouped(product)?;
    tamper(&y)?;
    trial.expect_within(&product.shape()?.to_string(), &y, &expected, shape.each.slack(backend.gpu().is_some()))?;
    trial.expect_checksum("grouped product", &y, |flag| backend.checksum_grouped(product, flag, 0))
}

/// Checks the grouped kernel at `shape` against f64, after `tamper` has had the result. Returns the worst error as a
/// share of its tolerance, or an error if that is not at most 1.
pub fn probe_grouped_product(
    backend: &Backend,
    shape: GroupedShape,
    tamper: &dyn Fn(&Tensor) -> Result<()>,
) -> Result<f64> {
    let mut trial = Trial::new(backend, shape.each.precision, Size::RAGGED, 0);
    compare(&mut trial, shape, tamper).map(|()| trial.worst)
}

pub(crate) fn check_products(trial: &mut Trial) -> Result<()> {
    let (&Trial { ref backend, precision, rows, width, .. }, seed) = (&*trial, trial.rng.clone().bits());
    // The layouts of records are the direct products' to check.
    let formats = [Format::Bf16, Format::F16, Format::Int8, Format::Nf4, Format::Fp8, Format::Q4K, Format::Q6K];
    let check = |format: Format| {
        let mut trial = Trial::new(backend, precision, Size::RAGGED, seed);
        let (n, k) = (rows.min(150), width.next_multiple_of(format.unit()[0].max(64)));
        let tf32 = precision == Precision::F32 && backend.gpu().is_some();
        for (height, gated) in [(1, true), (1, false), (8, true), (tallest_tile(precision), false)] {
            let output = if gated { precision } else { Precision::F32 };
            let each = ProjectionShape {
                tokens: 0,
                n,
                k,
                format,
                precision,
                tf32,
                output,
                norm: false,
                gated,
                residual: false,
            };
            let shape = GroupedShape { each, height, fans_out: gated };
            if n > 0 && backend.projects_grouped(&shape) {
                compare(&mut trial, shape, &|_| Ok(()))?;
            }
        }
        Ok(trial.worst)
    };
    trial.worst = formats.into_par_iter().map(check).collect::<Result<Vec<_>>>()?.into_iter().fold(0.0, f64::max);
    Ok(())
}
