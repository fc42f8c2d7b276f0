//! A short generation, held against the same weights in f32.

use sconce_runtime::doctor::{Check, Status};
use sconce_runtime::{Drift, Result};

use crate::{LanguageModel, Settings};

const PROMPT: &str = "A sconce is a lamp that is fixed to a wall. It lights the room, and";
const TOKENS: usize = 16;
/// Rounding to bf16 moves a log-probability by a few hundredths, and a wrong product by whole units.
const MAX_MEAN_ERROR: f64 = 0.2;

impl LanguageModel {
    /// Generates a few tokens and scores them again wholly in f32. Returns a row called `name` for `doctor`'s table, and
    /// each module's drift.
    pub fn examine(&self, name: &str) -> Result<(Check, Vec<Drift>)> {
        let (runtime, prompt) = (self.network().runtime(), self.files().encode_raw(PROMPT)?);
        let output =
            self.generate(vec![prompt], &Settings { max_tokens: TOKENS, ..Settings::default() })?.finish()?.remove(0);
        let (tokens, mut exact) = ([&output.prompt_tokens[..], &output.tokens].concat(), Vec::new());
        // The last call is the one in f32.
        let drift = runtime.drift(|| self.logprobs(&tokens).map(|logprobs| exact = logprobs))?;
        let errors =
            output.logprobs.iter().rev().zip(exact.iter().rev()).map(|(got, exact)| (f64::from(*got) - exact).abs());
        let error = errors.sum::<f64>() / output.tokens.len() as f64;

        let (report, gib) = (runtime.report(), self.network().weight_bytes() as f64 / f64::from(1 << 30));
        let (count, fallbacks, pinned) = (output.tokens.len(), report.fallbacks.len(), report.pinned.len());
        let detail = format!(
            "{count} tokens, log-probabilities {error:.1e} from f32, {gib:.2} GiB, {fallbacks} fallbacks, {pinned} pinned"
        );
        let status = if error <= MAX_MEAN_ERROR { Status::Pass } else { Status::Fail };
        Ok((Check::new(name, report.dtype, status, detail), drift))
    }
}
