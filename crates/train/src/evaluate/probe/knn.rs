//! DINO's classifier: the nearest training images by cosine vote, each with `exp(similarity / 0.07)`.

use rayon::prelude::*;
use sconce_runtime::{Precision, Result, Runtime};

use super::{Examples, best};

const TEMPERATURE: f64 = 0.07;
/// The rows of the two sets in one product.
const QUERIES: usize = 1 << 10;
const KEYS: usize = 1 << 14;

/// A similarity and a class.
type Neighbour = (f32, usize);

/// The class that `train` votes for, for each of `val`.
pub(super) fn classify(
    runtime: &Runtime,
    train: &Examples,
    val: &Examples,
    classes: usize,
    count: usize,
) -> Result<Vec<usize>> {
    let (site, width) = (runtime.site("probe.knn").pinned(), train.width());
    let upload = |rows: &[f32]| {
        site.upload(rows.chunks(width).flat_map(unit).collect(), (rows.len() / width, width), Precision::F32)
    };
    let queries = val.features.chunks(QUERIES * width).map(upload).collect::<Result<Vec<_>>>()?;
    let mut nearest: Vec<Vec<Neighbour>> = vec![Vec::new(); val.labels.len()];
    for (keys, labels) in train.features.chunks(KEYS * width).zip(train.labels.chunks(KEYS)) {
        let keys = upload(keys)?;
        for (queries, nearest) in queries.iter().zip(nearest.chunks_mut(QUERIES)) {
            let similarities =
                runtime.guard().run(|| site.download(&site.linear(queries, &keys, None, Precision::F32)?))?;
            nearest.par_iter_mut().zip(similarities.par_chunks(labels.len())).for_each(|(nearest, similarities)| {
                for (similarity, label) in similarities.iter().zip(labels) {
                    keep_nearest(nearest, (*similarity, *label), count);
                }
            });
        }
    }
    Ok(nearest.iter().map(|neighbours| vote(neighbours, classes)).collect())
}

fn unit(row: &[f32]) -> impl Iterator<Item = f32> {
    let length = row.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>().sqrt().max(1e-12);
    row.iter().map(move |value| (f64::from(*value) / length) as f32)
}

/// Keeps `nearest` sorted, and at most `count` long.
fn keep_nearest(nearest: &mut Vec<Neighbour>, candidate: Neighbour, count: usize) {
    if nearest.len() < count || candidate.0 > nearest[count - 1].0 {
        nearest.insert(nearest.partition_point(|other| other.0 >= candidate.0), candidate);
        nearest.truncate(count);
    }
}

fn vote(neighbours: &[Neighbour], classes: usize) -> usize {
    let mut votes = vec![0.0; classes];
    for (similarity, label) in neighbours {
        votes[*label] += (f64::from(*similarity) / TEMPERATURE).exp();
    }
    best(&votes)
}
