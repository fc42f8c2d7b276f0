//! Picks the next token from logits.
//!
//! The order is transformers': biases, penalties, temperature, top-k, top-p, min-p. A GPU does that itself where it can.
//! Otherwise its shortlist is usually enough, and failing that, each filter drops what it can of the row without sorting.

mod filters;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use sconce_models::qwen3::Logits;
use sconce_runtime::ops::{Draw, Pick, Shortlist};
use sconce_runtime::{Error, ErrorKind, Result, Rng};

use self::filters::Candidate;
use crate::guide::Mask;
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
    /// Is added to these tokens' logits before all the rest. Each is from -100 to 100.
    pub logit_bias: BTreeMap<u32, f32>,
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
            logit_bias: BTreeMap::new(),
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
        match self.logit_bias.iter().find(|(_, bias)| !(-100.0..=100.0).contains(*bias)) {
            Some((token, bias)) => {
                Err(Error::input(format!("logit_bias is {bias} for token {token}, and must be from -100 to 100")))
            }
            None => Ok(()),
        }
    }

    fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    fn may_raise_a_logit(&self) -> bool {
        let rewards = self.repetition_penalty < 1.0 || self.presence_penalty.min(self.frequency_penalty) < 0.0;
        rewards || self.logit_bias.values().any(|bias| *bias > 0.0)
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
    /// As the model gave it.
    pub logit: f32,
}

/// Chooses the tokens of one sequence, and remembers them for the penalties.
#[derive(Debug)]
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

    /// What to ask of the device: the draw itself, unless single tokens are treated differently from the rest.
    pub fn pick(&self) -> Pick {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        if self.settings.has_penalties() || !self.settings.logit_bias.is_empty() || !self.ids.gaps.is_empty() {
            return Pick::Nothing;
        }
        Pick::Draw(Draw { temperature, top_k, top_p, min_p, tokens: self.ids.end, uniform: self.rng.clone().uniform() })
    }

    /// The next token, among those of `mask`. Logits that leave none are an [`ErrorKind::NonFinite`] error.
    pub fn sample(&self, logits: &[f32], mask: Option<&Mask>) -> Result<Choice> {
        let token = self.draw(&self.candidates(logits, mask));
        let token = token.ok_or_else(|| Error::new(ErrorKind::NonFinite, "no token has a finite logit"))?;
        Ok(Choice { token, logit: logits[token as usize] })
    }

    /// What [`Self::sample`] would choose from the whole row, or `None` if a token outside `list` has a chance.
    pub fn sample_shortlist(&self, list: &Shortlist, mask: Option<&Mask>) -> Option<Choice> {
        let needed = if self.settings.temperature == 0.0 { 1 } else { self.settings.top_k };
        if needed == 0 || self.settings.may_raise_a_logit() {
            return None;
        }
        let score = |&(token, logit): &(u32, f32)| {
            let score = self.adjusted(token, logit);
            let is_allowed = self.ids.has(token) && mask.is_none_or(|mask| mask.allows(token));
            (is_allowed && score > list.floor).then_some((token, logit, score))
        };
        let mut listed: Vec<_> =
            list.entries.iter().filter(|(_, logit)| *logit > list.floor).filter_map(score).collect();
        if listed.len() < needed {
            return None;
        }
        listed.sort_unstable_by_key(|(token, ..)| *token);
        let place = self.draw(&self.filter(&listed.iter().map(|(.., score)| *score).collect::<Vec<_>>()))?;
        let (token, logit, _) = listed[place as usize];
        Some(Choice { token, logit })
    }

    /// Goes on to the next draw, whoever made this one.
    pub fn accept(&mut self, token: u32) {
        self.rng.uniform();
        if self.settings.has_penalties() {
            *self.seen.entry(token).or_default() += 1;
        }
    }

    fn draw(&self, candidates: &[Candidate]) -> Option<u32> {
        let last = candidates.last()?;
        let mut remaining = self.rng.clone().uniform() * filters::total(candidates);
        let drawn = candidates.iter().find(|candidate| {
            remaining -= f64::from(candidate.weight);
            remaining < 0.0
        });
        Some(drawn.unwrap_or(last).token)
    }

    fn adjusted(&self, token: u32, logit: f32) -> f32 {
        let biased = logit + self.settings.logit_bias.get(&token).unwrap_or(&0.0);
        self.seen.get(&token).map_or(biased, |&times| self.settings.penalised(biased, times))
    }

    /// The tokens that may be drawn, with weights in proportion to their probabilities.
    fn candidates(&self, logits: &[f32], mask: Option<&Mask>) -> Vec<Candidate> {
        let mut scores = logits[..logits.len().min(self.ids.end)].to_vec();
        for &token in self.seen.keys().chain(self.settings.logit_bias.keys()) {
            if let Some(score) = scores.get_mut(token as usize) {
                *score = self.adjusted(token, logits[token as usize]);
            }
        }
        for &gap in &self.ids.gaps {
            if let Some(score) = scores.get_mut(gap as usize) {
                *score = f32::NEG_INFINITY;
            }
        }
        if let Some(mask) = mask {
            let forbidden = (0..).zip(&mut scores).filter(|(token, _)| !mask.allows(*token));
            forbidden.for_each(|(_, score)| *score = f32::NEG_INFINITY);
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

/// The `count` likeliest tokens of a row and their logits, from the highest down.
pub(crate) fn likeliest(logits: &Logits, row: usize, count: usize) -> Result<Vec<(u32, f32)>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    let Shortlist { mut entries, floor, .. } = logits.shortlist(row)?;
    entries.retain(|(_, logit)| *logit > floor);
    if entries.len() < count {
        let values = logits.row(row)?;
        let lowest = filters::kth_highest(&values, count);
        entries = (0..).zip(values).filter(|(_, logit)| *logit >= lowest).collect();
    }
    entries.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    entries.truncate(count);
    Ok(entries)
}
