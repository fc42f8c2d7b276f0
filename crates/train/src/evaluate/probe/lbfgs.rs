//! L-BFGS with a backtracking line search, for a smooth convex function.

use std::collections::VecDeque;

use nalgebra::DVector;
use sconce_runtime::Result;

pub(super) const MAX_ITERATIONS: usize = 1000;
/// The steps that the curvature is estimated from.
const MEMORY: usize = 10;
/// It has converged once no entry of the gradient is larger.
const TOLERANCE: f64 = 1e-5;
/// Armijo's share of the decrease that the slope promises.
const SUFFICIENT_DECREASE: f64 = 1e-4;
const MAX_HALVINGS: usize = 20;

type Vector = DVector<f64>;

/// The minimum of `function`, which gives a value and a gradient, and whether it was reached within the iterations.
pub(super) fn minimise(len: usize, function: impl Fn(&Vector) -> Result<(f64, Vector)>) -> Result<(Vector, bool)> {
    let mut point = Vector::zeros(len);
    let (mut value, mut gradient) = function(&point)?;
    let mut history = VecDeque::new();
    for _ in 0..MAX_ITERATIONS {
        if gradient.amax() <= TOLERANCE {
            return Ok((point, true));
        }
        let mut step = -newton_direction(&gradient, &history);
        let mut found = None;
        for _ in 0..MAX_HALVINGS {
            let (next_value, next_gradient) = function(&(&point + &step))?;
            if next_value < value + SUFFICIENT_DECREASE * gradient.dot(&step) {
                found = Some((next_value, next_gradient));
                break;
            }
            step /= 2.0;
        }
        // What is left to gain is lost in the function's rounding.
        let Some((next_value, next_gradient)) = found else { return Ok((point, true)) };
        point += &step;
        let change = &next_gradient - &gradient;
        if step.dot(&change) > 0.0 {
            history.push_front((step, change));
            history.truncate(MEMORY);
        }
        value = next_value;
        gradient = next_gradient;
    }
    Ok((point, false))
}

/// The inverse Hessian's estimate times `gradient`, from the steps and the gradient's changes, newest first.
fn newton_direction(gradient: &Vector, history: &VecDeque<(Vector, Vector)>) -> Vector {
    let mut direction = gradient.clone();
    let mut shares = Vec::new();
    for (step, change) in history {
        let share = step.dot(&direction) / step.dot(change);
        direction.axpy(-share, change, 1.0);
        shares.push(share);
    }
    direction *=
        history.front().map_or(1.0 / gradient.norm(), |(step, change)| step.dot(change) / change.norm_squared());
    for ((step, change), share) in history.iter().zip(shares).rev() {
        let correction = share - change.dot(&direction) / step.dot(change);
        direction.axpy(correction, step, 1.0);
    }
    direction
}
