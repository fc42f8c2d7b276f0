//! What the Fréchet distance needs of linear algebra, for positive semi-definite matrices as lists of rows.

use rayon::prelude::*;

pub(super) fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

fn subtract(values: &mut [f64], multiple: f64, other: &[f64]) {
    values.iter_mut().zip(other).for_each(|(value, other)| *value -= multiple * other);
}

/// The columns of an `A` with `A Aᵀ = matrix`, as many as its rank: Cholesky's method, taking the largest pivot first.
pub(super) fn square_root_factor(matrix: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let mut unexplained: Vec<f64> = matrix.iter().enumerate().map(|(index, row)| row[index]).collect();
    let rounding = unexplained.iter().sum::<f64>().max(0.0) * 64.0 * f64::EPSILON;
    let mut columns: Vec<Vec<f64>> = Vec::new();
    while let Some((pivot, &variance)) = unexplained.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1))
        && variance > rounding
    {
        let mut column = matrix[pivot].clone();
        columns.iter().for_each(|earlier| subtract(&mut column, earlier[pivot], earlier));
        column.iter_mut().for_each(|value| *value /= variance.sqrt());
        unexplained.iter_mut().zip(&column).for_each(|(left, value)| *left -= value * value);
        unexplained[pivot] = 0.0;
        columns.push(column);
    }
    columns
}

/// Householder's reduction to a tridiagonal matrix: each diagonal value, and the square of the one beside it that
/// joins it to the next.
fn tridiagonal(mut matrix: Vec<Vec<f64>>) -> Vec<(f64, f64)> {
    let mut band = Vec::new();
    while let Some(mut normal) = matrix.pop() {
        let last = matrix.len();
        let diagonal = normal[last];
        normal.truncate(last);
        let squares = dot(&normal, &normal);
        band.push((diagonal, squares));
        if !squares.is_normal() {
            continue;
        }
        // The mirror that takes the rest of this row onto its last value, applied to what is left from both sides.
        normal[last - 1] += squares.sqrt().copysign(normal[last - 1]);
        let half = dot(&normal, &normal) / 2.0;
        let mut image: Vec<f64> = matrix.par_iter().map(|row| dot(row, &normal) / half).collect();
        let along = dot(&image, &normal) / (2.0 * half);
        subtract(&mut image, along, &normal);
        matrix.par_iter_mut().enumerate().for_each(|(index, row)| {
            subtract(row, normal[index], &image);
            subtract(row, image[index], &normal);
        });
    }
    band
}

/// None is below 0. Each is found by bisection, from how many pivots are negative once a guess is taken off the diagonal.
pub(super) fn eigenvalues(matrix: Vec<Vec<f64>>) -> Vec<f64> {
    let band = tridiagonal(matrix);
    let trace: f64 = band.iter().map(|(diagonal, _)| diagonal).sum();
    let count_below = |guess: f64| {
        let (mut carried, mut count) = (0.0, 0);
        for (diagonal, joining) in &band {
            let pivot = diagonal - guess - carried;
            count += usize::from(pivot <= 0.0);
            carried = joining / if pivot == 0.0 { -f64::MIN_POSITIVE } else { pivot };
        }
        count
    };
    let find = |index: usize| {
        let (mut low, mut high) = (0.0, trace);
        for _ in 0..64 {
            let middle = f64::midpoint(low, high);
            *(if count_below(middle) > index { &mut high } else { &mut low }) = middle;
        }
        low
    };
    (0..band.len()).into_par_iter().map(find).collect()
}
