//! What every task takes over from its checkpoint.

use sconce_runtime::{Report, Runtime};

use crate::checkpoint::State;

/// Keeps the modules in f32 that an `earlier` run had there, and returns how many more that makes.
pub fn inherit_pins(runtime: &Runtime, earlier: &Report) -> usize {
    let before = runtime.report().pinned.len();
    runtime.adopt_pins(earlier);
    runtime.report().pinned.len() - before
}

/// Allows for a moving average that a resume turns on or off. Its decay `was` one number and `is` another.
pub fn note_changed_average<Record>(state: &mut State<Record>, [was, is]: [f64; 2], notify: impl Fn(&str)) {
    if was > 0.0 && is == 0.0 {
        notify("`optimizer.ema` is now 0, so later checkpoints will not hold the moving average");
    }
    if was == 0.0 && is > 0.0 {
        state.history.average_from = state.step;
    }
}
