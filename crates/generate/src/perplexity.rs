//! How well a model predicts a text.

use sconce_models::qwen3::{Cache, Feed};
use sconce_runtime::{Error, Result};
use serde::Serialize;

use crate::LanguageModel;

/// Tokens whose logits exist at once: 150 MB for Qwen3.
const CHUNK: usize = 256;

/// A text's score.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Perplexity {
    /// The exponential of the scored tokens' mean negative log-probability.
    pub perplexity: f64,
    /// The tokens of the text.
    pub tokens: usize,
    /// All but the first of each window.
    pub scored: usize,
    /// The length of a window.
    pub window: usize,
}

impl LanguageModel {
    /// The log-probability of each token after the first, given all before it.
    pub fn logprobs(&self, tokens: &[u32]) -> Result<Vec<f64>> {
        self.network().config().check_tokens(0, tokens)?;
        self.network().require_cache_memory(tokens.len())?;
        let (mut session, mut cache, mut logprobs) = (self.network().session(), Cache::default(), Vec::new());
        for (inputs, targets) in tokens[..tokens.len() - 1].chunks(CHUNK).zip(tokens[1..].chunks(CHUNK)) {
            let logits = session.score(Feed { cache: &mut cache, tokens: inputs })?;
            for (row, target) in targets.iter().enumerate() {
                logprobs.push(logits.logprob(row, *target)?);
            }
        }
        Ok(logprobs)
    }

    /// Scores `tokens` in consecutive windows, each from position 0. `progress` gets the number of tokens done, and
    /// an error from it stops the work.
    pub fn perplexity(
        &self,
        tokens: &[u32],
        window: usize,
        mut progress: impl FnMut(usize) -> Result<()>,
    ) -> Result<Perplexity> {
        if tokens.len().min(window) < 2 {
            return Err(Error::input("perplexity needs a text and a window of at least two tokens"));
        }
        let (mut total, mut scored) = (0.0, 0);
        for (index, part) in tokens.chunks(window).enumerate() {
            total += self.logprobs(part)?.iter().sum::<f64>();
            scored += part.len() - 1;
            progress(index * window + part.len())?;
        }
        Ok(Perplexity { perplexity: (-total / scored as f64).exp(), tokens: tokens.len(), scored, window })
    }
}
