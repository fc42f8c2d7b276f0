//! Picks the next token from logits, on the host.
//!
//! The order is transformers': penalties, temperature, top-k, top-p, min-p. A vocabulary has 150,000 entries and few
//! of them matter, so each filter first drops what it can without sorting. Usually the device's shortlist is enough.

mod filters;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use sconce_runtime::ops::Shortlist;
use sconce_runtime::{Error, ErrorKind, Result, Rng};

use self::filters::Candidate;
use crate::tokenizer::TokenIds;

/// How tokens are chosen. The default is greedy, with every filter and penalty off.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits. 0 is greedy.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens, and any that tie with the last. 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens whose probabilities reach this sum. 1 keeps all.
    pub top_p: f32,
    /// Drops tokens less likely than this share of the likeliest. 0 keeps all.
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the reply. 1 is off.
    pub repetition_penalty: f32,
    /// Is then subtracted from the logit of each token that is in the reply.
    pub presence_penalty: f32,
    /// Is also subtracted, once for each time that the token is in the reply.
    pub frequency_penalty: f32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
        }
    }
}

impl Sampling {
    /// Refuses a setting that is out of range, by name.
    pub fn validate(&self) -> Result<()> {
        for (name, value, range, in_words) in [
            ("temperature", self.temperature, 0.0..=f32::MAX, "finite and at least 0"),
            ("top_p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("min_p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            ("repetition_penalty", self.repetition_penalty, f32::MIN_POSITIVE..=f32::MAX, "finite and above 0"),
            ("presence_penalty", self.presence_penalty, -2.0..=2.0, "from -2 to 2"),
            ("frequency_penalty", self.frequency_penalty, -2.0..=2.0, "from -2 to 2"),
        ] {
            if !range.contains(&value) {
                return Err(Error::input(format!("{name} is {value}, and must be {in_words}")));
            }
        }
        Ok(())
    }

    fn penalised(&self, logit: f32, times_in_reply: u32) -> f32 {
        let scaled = if logit < 0.0 { logit * self.repetition_penalty } else { logit / self.repetition_penalty };
        let presence = if times_in_reply > 0 { self.presence_penalty } else { 0.0 };
        (scaled - presence - self.frequency_penalty * times_in_reply as f32).min(f32::MAX)
    }
}

/// A chosen token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Choice {
    /// Its id.
    pub token: u32,
    /// Its log-probability under all the model's logits, before penalties, temperature and filters.
    pub logprob: f32,
}

/// Chooses the tokens of one sequence, and remembers them for the penalties.
#[derive(Clone, Debug)]
pub(crate) struct Sampler {
    settings: Sampling,
    ids: TokenIds,
    rng: Rng,
    /// How often each token is in the reply. Tokens that are only in the prompt have 0.
    seen: BTreeMap<u32, u32>,
}

impl Sampler {
    /// A sampler for the reply to `prompt`, which only picks from `ids`.
    /// Give each sequence its own fork of the generator, so that batching cannot change it.
    pub fn new(settings: &Sampling, ids: TokenIds, prompt: &[u32], rng: Rng) -> Result<Self> {
        settings.validate()?;
        let penalised_prompt = if settings.repetition_penalty == 1.0 { &[] } else { prompt };
        let seen = penalised_prompt.iter().map(|&token| (token, 0)).collect();
        Ok(Self { settings: settings.clone(), ids, rng, seen })
    }

    /// Chooses the next token. A logit that is NaN or +∞ is an [`ErrorKind::NonFinite`] error, and changes nothing.
    pub fn sample(&mut self, logits: &[f32]) -> Result<Choice> {
        let (max, log_sum) = filters::max_and_log_sum(logits);
        if !log_sum.is_finite() {
            return Err(Error::new(ErrorKind::NonFinite, "the logits are NaN or infinite"));
        }
        let candidates = self.candidates(logits);
        let token =
            self.draw(&candidates).ok_or_else(|| Error::new(ErrorKind::NonFinite, "no token has a finite logit"))?;
        Ok(Choice { token, logprob: logits[token as usize] - max - log_sum })
    }

    /// What [`Self::sample`] would choose from the whole row, or `None` if a token outside `list` has a chance.
    pub(crate) fn sample_shortlist(&mut self, list: &Shortlist) -> Option<Choice> {
        let Sampling { temperature, top_k, repetition_penalty, presence_penalty, frequency_penalty, .. } =
            self.settings;
        let needed = if temperature == 0.0 { 1 } else { top_k };
        if needed == 0 || repetition_penalty < 1.0 || presence_penalty.min(frequency_penalty) < 0.0 {
            return None;
        }
        let score = |&(token, logit): &(u32, f32)| {
            let exists = (token as usize) < self.ids.end && self.ids.gaps.binary_search(&token).is_err();
            let score = self.seen.get(&token).map_or(logit, |&times| self.settings.penalised(logit, times));
            (exists && score > list.floor).then_some((token, logit, score))
        };
        let mut listed: Vec<_> =
            list.entries.iter().filter(|(_, logit)| *logit > list.floor).filter_map(score).collect();
        if listed.len() < needed {
            return None;
        }
        listed.sort_unstable_by_key(|(token, ..)| *token);
        let mut candidates = self.filter(&listed.iter().map(|(.., score)| *score).collect::<Vec<_>>());
        candidates.iter_mut().for_each(|candidate| candidate.token = listed[candidate.token as usize].0);
        let token = self.draw(&candidates)?;
        let (_, logit, _) = listed.into_iter().find(|(listed, ..)| *listed == token)?;
        Some(Choice { token, logprob: (f64::from(logit) - list.log_sum) as f32 })
    }

    /// Leaves it as if it had drawn `token`.
    pub(crate) fn restore(&mut self, token: u32) {
        self.rng.uniform();
        *self.seen.entry(token).or_default() += 1;
    }

    fn draw(&mut self, candidates: &[Candidate]) -> Option<u32> {
        let last = candidates.last()?;
        let mut remaining = self.rng.uniform() * filters::total(candidates);
        let drawn = candidates.iter().find(|candidate| {
            remaining -= f64::from(candidate.weight);
            remaining < 0.0
        });
        let token = drawn.unwrap_or(last).token;
        *self.seen.entry(token).or_default() += 1;
        Some(token)
    }

    /// The tokens that may be drawn, with weights in proportion to their probabilities.
    fn candidates(&self, logits: &[f32]) -> Vec<Candidate> {
        let mut scores = logits[..logits.len().min(self.ids.end)].to_vec();
        for (&token, &times_in_reply) in &self.seen {
            if let Some(score) = scores.get_mut(token as usize) {
                *score = self.settings.penalised(*score, times_in_reply);
            }
        }
        for &gap in &self.ids.gaps {
            if let Some(score) = scores.get_mut(gap as usize) {
                *score = f32::NEG_INFINITY;
            }
        }
        self.filter(&scores)
    }

    /// The places in `scores` that pass the filters.
    fn filter(&self, scores: &[f32]) -> Vec<Candidate> {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        if temperature == 0.0 {
            return filters::likeliest(scores).into_iter().collect();
        }
        let mut candidates = filters::top_k(scores, top_k, temperature);
        filters::top_p(&mut candidates, top_p);
        candidates.retain(|candidate| candidate.weight >= min_p);
        candidates
    }
}
