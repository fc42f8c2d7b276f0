//! The Fréchet distance between the Gaussians that fit two sets of features.

use nalgebra::{DMatrix, DVector};
use rayon::prelude::*;

/// Running sums of features and of their products, in f64. Those of several ranks add up.
pub(crate) struct Moments {
    width: usize,
    /// The count, the sums, and a square matrix whose lower triangle holds the sums of products.
    pub(crate) sums: Vec<f64>,
}

impl Moments {
    pub(crate) fn new(width: usize) -> Self {
        Self { width, sums: vec![0.0; 1 + width + width * width] }
    }

    /// Counts the rows of `features`.
    pub(crate) fn add(&mut self, features: &[f32]) {
        let (features, width): (Vec<f64>, _) = (features.iter().copied().map(f64::from).collect(), self.width);
        self.sums[0] += (features.len() / width) as f64;
        let (totals, products) = self.sums[1..].split_at_mut(width);
        products.par_chunks_mut(width).zip(totals).enumerate().for_each(|(index, (products, total))| {
            for row in features.chunks(width) {
                *total += row[index];
                products.iter_mut().zip(&row[..=index]).for_each(|(sum, other)| *sum += row[index] * other);
            }
        });
    }

    /// The mean and the unbiased covariance of at least two rows.
    fn gaussian(&self) -> (DVector<f64>, DMatrix<f64>) {
        let (count, (totals, products)) = (self.sums[0], self.sums[1..].split_at(self.width));
        let covariance = |i: usize, j: usize| {
            (products[i.max(j) * self.width + i.min(j)] - totals[i] * totals[j] / count) / (count - 1.0)
        };
        (DVector::from_column_slice(totals) / count, DMatrix::from_fn(self.width, self.width, covariance))
    }

    /// `|m₁ - m₂|² + tr(C₁ + C₂ - 2 √(C₁ C₂))`, which is the squared distance, as is the custom.
    ///
    /// With `C₁ = A Aᵀ` and `C₂ = B Bᵀ`, the root's trace is the sum of the singular values of `Aᵀ B`. That is real
    /// whatever the rounding, and as small as the ranks are when there are fewer images than features.
    pub(crate) fn distance(&self, other: &Self) -> f64 {
        let (first_mean, first) = self.gaussian();
        let (second_mean, second) = other.gaussian();
        let apart = (first_mean - second_mean).norm_squared() + first.trace() + second.trace();
        // The decompositions would iterate for ever.
        if !apart.is_finite() {
            return f64::NAN;
        }
        let (first, second) = rayon::join(|| square_root_factor(first), || square_root_factor(second));
        let overlap = first.transpose() * second;
        let root = if overlap.is_empty() { 0.0 } else { overlap.singular_values().sum() };
        (apart - 2.0 * root).max(0.0)
    }
}

/// An `A` with `A Aᵀ = covariance`, and as many columns as its rank: Cholesky's factor, by the largest pivots.
///
/// nalgebra's takes no singular matrix, and its eigenvectors cost many times as much at Inception's width.
fn square_root_factor(covariance: DMatrix<f64>) -> DMatrix<f64> {
    let rounding = covariance.trace().max(0.0) * 64.0 * f64::EPSILON;
    let mut unexplained = covariance.diagonal();
    let mut factor = DMatrix::<f64>::zeros(covariance.nrows(), covariance.nrows());
    let mut rank = 0;
    while rank < factor.ncols()
        && let (pivot, variance) = unexplained.argmax()
        && variance > rounding
    {
        let earlier = factor.columns(0, rank);
        let column = (covariance.column(pivot) - earlier * earlier.row(pivot).transpose()) / variance.sqrt();
        unexplained -= column.component_mul(&column);
        unexplained[pivot] = 0.0;
        factor.set_column(rank, &column);
        rank += 1;
    }
    factor.columns(0, rank).into()
}

#[cfg(test)]
mod tests {
    use candle_core::Device;
    use sconce_runtime::weights::WeightFile;

    use super::*;

    /// By `tests/reference/latents.py`.
    #[test]
    fn distances_match_scipy_with_many_images_or_few() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/latents/frechet.safetensors");
        let file = WeightFile::open(path).unwrap();
        for case in ["many", "few", "two", "constant", "same", "one_feature"] {
            let load = |part: &str| file.load(&format!("{case}.{part}"), &Device::Cpu).unwrap();
            let [first, second] = ["first", "second"].map(load).map(|features| {
                let (width, values) = (features.dims()[1], features.flatten_all().unwrap().to_vec1().unwrap());
                let mut moments = Moments::new(width);
                values.chunks(7 * width).for_each(|batch| moments.add(batch));
                moments
            });
            let expected = load("distance").to_vec1::<f64>().unwrap()[0];
            for got in [first.distance(&second), second.distance(&first)] {
                assert!((got - expected).abs() <= 1e-6 * expected.max(1.0), "{case}: {got} against {expected}");
            }
        }
    }
}
