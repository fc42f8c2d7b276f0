//! Guarded forward passes.
//!
//! A pass writes only past the end of each cache, and the caches advance once the guard has accepted it. So the guard
//! can redo a pass as often as it needs to.

use candle_core::Tensor;
use sconce_runtime::ops::{ForwardBatch, Replay, Shortlist, Site};
use sconce_runtime::{Error, ErrorKind, Guard, Result};

use super::{Cache, Qwen3};

/// The next tokens of one sequence.
pub struct Feed<'a> {
    /// What came before them.
    pub cache: &'a mut Cache,
    /// At least one token.
    pub tokens: &'a [u32],
}

/// Runs one model's passes. On a GPU it replays those that repeat as a CUDA graph.
pub struct Session<'a> {
    model: &'a Qwen3,
    decoding: Decoding,
}

/// The last pass in which each sequence had one token. A session leaves it to the model's next one.
#[derive(Default)]
pub(super) struct Decoding {
    replay: Replay<[Tensor; 2]>,
    batch: Option<ForwardBatch>,
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        std::mem::swap(&mut *self.model.idle_decoding(), &mut self.decoding);
    }
}

/// The tokens that a pass makes logits for.
#[derive(Clone, Copy, PartialEq)]
enum LogitRows {
    LastTokens,
    EveryToken,
}

/// Rows of finite logits. They stay on the device, and the next pass may overwrite them.
pub struct Logits<'a> {
    site: &'a Site,
    values: Tensor,
    shortlists: Vec<Shortlist>,
}

impl Qwen3 {
    /// Prepares to run passes.
    pub fn session(&self) -> Session<'_> {
        Session { model: self, decoding: std::mem::take(&mut self.idle_decoding()) }
    }
}

impl Session<'_> {
    /// Adds each feed's tokens to its cache, and returns one row of logits for each feed: its last token's.
    ///
    /// With `spot_check`, every output of every linear layer is checked, and a sample of each attention. Without it, only
    /// non-finite results are caught, until a later pass with it vouches for the kernels.
    pub fn advance(&mut self, feeds: &mut [Feed], spot_check: bool) -> Result<Logits<'_>> {
        self.forward(
            feeds,
            LogitRows::LastTokens,
            self.model.runtime().guard().spot_check_with_rollback(spot_check).forgives_once(),
        )
    }

    /// Like [`Self::advance`] with its checks, but returns a row for every token.
    pub fn score(&mut self, feed: Feed) -> Result<Logits<'_>> {
        self.forward(&mut [feed], LogitRows::EveryToken, self.model.runtime().guard().forgives_once())
    }

    fn forward(&mut self, feeds: &mut [Feed], rows: LogitRows, guard: Guard) -> Result<Logits<'_>> {
        let Self { model, decoding } = self;
        let (runtime, site) = (model.runtime(), model.site());
        if feeds.is_empty() {
            return Err(Error::input("a pass needs at least one sequence"));
        }
        let (mut tokens, mut ends) = (Vec::new(), Vec::new());
        for feed in &*feeds {
            model.config().check_tokens(feed.cache.tokens.len(), feed.tokens)?;
            tokens.extend(feed.tokens);
            ends.push(tokens.len() as u32 - 1);
        }
        let is_decoding = tokens.len() == feeds.len();
        let chosen =
            (rows == LogitRows::LastTokens && !is_decoding).then(|| Tensor::new(ends, runtime.device())).transpose()?;

        let (values, shortlists) = guard.run(|| {
            let spans =
                feeds.iter_mut().map(|feed| feed.cache.reserve(model, feed.tokens.len())).collect::<Result<_>>()?;
            let mut batch =
                site.forward_batch(model.heads(), &tokens, spans, decoding.batch.take_if(|_| is_decoding))?;
            let work = || {
                let logits = model.forward(&batch, chosen.as_ref())?;
                Ok([site.shortlist(&logits)?, logits])
            };
            let [records, logits] =
                if is_decoding { decoding.replay.run(runtime, batch.identity(), work)? } else { work()? };
            let shortlists = site.read_shortlists(&records)?;
            if is_decoding {
                batch.release_caches();
                decoding.batch = Some(batch);
            }
            match shortlists.iter().all(|list| list.log_sum.is_finite()) {
                true => Ok((logits, shortlists)),
                false => Err(Error::new(ErrorKind::NonFinite, "a logit is not finite")),
            }
        })?;
        feeds.iter_mut().for_each(|feed| feed.cache.tokens.extend(feed.tokens));
        Ok(Logits { site, values, shortlists })
    }
}

impl Logits<'_> {
    /// The likeliest tokens of each row, which are on the host already.
    #[doc(hidden)]
    pub fn shortlists(&self) -> &[Shortlist] {
        &self.shortlists
    }

    /// Copies a row to the host.
    pub fn row(&self, row: usize) -> Result<Vec<f32>> {
        self.site.download(&part(&self.values, "row", row)?)
    }

    /// The log-probability of `token` in a row.
    pub fn logprob(&self, row: usize, token: u32) -> Result<f64> {
        let logit = self.site.download(&part(&part(&self.values, "row", row)?, "token", token as usize)?)?[0];
        Ok(f64::from(logit) - self.shortlists[row].log_sum)
    }
}

fn part(values: &Tensor, what: &str, index: usize) -> Result<Tensor> {
    match values.dim(0)? {
        count if index < count => Ok(values.narrow(0, index, 1)?.squeeze(0)?),
        count => Err(Error::input(format!("there is no {what} {index} among the logits' {count}"))),
    }
}
