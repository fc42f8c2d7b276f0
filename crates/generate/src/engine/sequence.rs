//! One reply in the making.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use sconce_models::qwen3::{Logits, Qwen3Config};
use sconce_runtime::ops::Pick;
use sconce_runtime::{Error, Result, Rng};

use super::pages::PageTable;
use super::wording::Wording;
use crate::guide::Guide;
use crate::sampling::{Choice, likeliest};
use crate::settings::check_prompt;
use crate::tokenizer::TokenIds;
use crate::{FinishReason, Prefill, Sampler, Scored, Settings, TextStream, Token, Tokenizer};

pub(crate) struct Sequence {
    /// What its tokens give as their `prompt`.
    pub(crate) index: usize,
    /// The prompt and the reply so far.
    pub(super) tokens: Vec<u32>,
    pub(super) prompt_len: usize,
    /// How many of them the cache has, in the pages of `table`.
    pub(super) computed: usize,
    pub(super) table: PageTable,
    /// Whether it was in a pass that failed, and has not been through one alone since.
    pub(super) is_suspect: bool,
    pub(super) guide: Option<Guide>,
    /// Until the first token takes it.
    pub(super) prefill: Option<Prefill>,
    /// The length at which it ends.
    limit: usize,
    sampler: Sampler,
    /// Absent without a tokenizer, and once the outbox has taken it.
    pub(super) wording: Option<Wording>,
    eos_tokens: Vec<u32>,
    top_logprobs: usize,
    prompt_logprobs: bool,
    cancel: Arc<AtomicBool>,
}

impl Sequence {
    /// A reply to `prompt` in a cache of `cache_tokens`. It draws from that `stream` of the seed.
    pub(crate) fn new(
        config: &Qwen3Config,
        tokenizer: Option<&Tokenizer>,
        cache_tokens: usize,
        prompt: Vec<u32>,
        settings: &Settings,
        stream: usize,
    ) -> Result<Self> {
        check_prompt(config, &prompt)?;
        settings.validate_for(config)?;
        if prompt.len() >= cache_tokens {
            let problem = format!("the prompt has {} tokens, and the cache holds {cache_tokens}", prompt.len());
            return Err(Error::input(problem).advise("Shorten it, or give the cache more tokens"));
        }
        let every_id = TokenIds { end: config.vocab_size, gaps: Vec::new() };
        let ids = tokenizer.map_or(every_id, |tokenizer| tokenizer.ids().clone());
        let text = tokenizer.map(|tokenizer| TextStream::new(tokenizer, &settings.stop_strings)).transpose()?;
        Ok(Self {
            index: stream,
            prompt_len: prompt.len(),
            computed: 0,
            table: PageTable::default(),
            is_suspect: false,
            guide: tokenizer.and_then(|tokenizer| Guide::new(tokenizer, &prompt, settings)),
            prefill: Some(Prefill::default()),
            limit: settings.limit(prompt.len())?.min(config.max_position_embeddings).min(cache_tokens),
            sampler: Sampler::new(&settings.sampling, ids, &prompt, Rng::new(settings.seed).fork(stream as u64))?,
            wording: text.map(|text| Wording::new(text, &settings.eos_tokens)),
            eos_tokens: settings.eos_tokens.clone(),
            top_logprobs: settings.top_logprobs,
            prompt_logprobs: settings.prompt_logprobs,
            cancel: settings.cancel.clone(),
            tokens: prompt,
        })
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.cancel.load(Ordering::Relaxed)
    }

    /// The tokens that a pass has yet to read.
    pub(super) fn unread(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// Whether all that it lacks is the token that it has just been given.
    pub(super) fn is_decoding(&self) -> bool {
        self.unread() == 1 && self.prefill.is_none()
    }

    /// Whether each token that it reads needs a row of logits.
    pub(super) fn is_scoring(&self) -> bool {
        self.prompt_logprobs && self.prefill.is_some()
    }

    /// The tokens that it needs no logits for, and so can take from the cache.
    pub(super) fn reusable(&self) -> &[u32] {
        match &self.prefill {
            Some(prefill) if self.prompt_logprobs => &self.tokens[..prefill.logprobs.len()],
            _ => &self.tokens[..self.tokens.len() - 1],
        }
    }

    /// Starts, or starts again, from the `cached` tokens in `table`.
    pub(super) fn start(&mut self, table: PageTable, cached: usize) {
        self.table = table;
        self.computed = cached;
        if let Some(prefill) = &mut self.prefill {
            prefill.cached_tokens = cached;
            prefill.logprobs.truncate(cached);
        }
    }

    /// What it wants of a pass that reads its next `count` tokens.
    pub(super) fn picks(&self, count: usize) -> impl Iterator<Item = Pick> {
        let end = self.computed + count;
        let first = if self.is_scoring() { self.computed + 1 } else { end };
        let pick = |position: usize| match self.tokens.get(position) {
            Some(known) => Pick::Token(*known),
            None => self.guide.as_ref().and_then(Guide::pick).unwrap_or_else(|| self.sampler.pick()),
        };
        (first..=end).map(pick)
    }

    /// Takes the rows of `logits` that its picks were for. That gives a token, unless it has more to read.
    pub(super) fn advance(&mut self, logits: &Logits, rows: std::ops::Range<usize>) -> Result<Option<Token>> {
        let last = rows.end - 1;
        if self.is_scoring() {
            let known = rows.start..rows.end - usize::from(self.unread() == 0);
            let scores = known.map(|row| self.score(logits, row, self.picked(logits, row)?));
            let scores = scores.collect::<Result<Vec<_>>>()?;
            self.prefill.get_or_insert_default().logprobs.extend(scores);
        }
        if self.unread() > 0 {
            return Ok(None);
        }
        let choice = self.choose(logits, last)?;
        let scored = self.score(logits, last, choice)?;
        self.push(scored).map(Some)
    }

    /// Adds a token that was chosen earlier.
    pub(crate) fn restore(&mut self, id: u32, logprob: f32) -> Result<Token> {
        self.push(Scored { id, logprob, top_logprobs: Vec::new() })
    }

    fn picked(&self, logits: &Logits, row: usize) -> Result<Choice> {
        let (token, logit) = logits.picked()[row].choice.ok_or_else(|| Error::failed("a token was not scored"))?;
        Ok(Choice { token, logit })
    }

    fn choose(&mut self, logits: &Logits, row: usize) -> Result<Choice> {
        let drawn = if logits.picked()[row].choice.is_some() {
            self.picked(logits, row)?
        } else {
            let mask = self.guide.as_mut().map(Guide::mask).transpose()?.flatten();
            match self.sampler.sample_shortlist(&logits.shortlist(row)?, mask) {
                Some(choice) => choice,
                None => self.sampler.sample(&logits.row(row)?, mask)?,
            }
        };
        match self.guide.as_ref().and_then(|guide| guide.replacement(drawn.token)) {
            Some(token) => Ok(Choice { token, logit: logits.row(row)?[token as usize] }),
            None => Ok(drawn),
        }
    }

    /// All of a row's log-probabilities have one normaliser, so the chosen token's equals its own among the likeliest.
    fn score(&self, logits: &Logits, row: usize, choice: Choice) -> Result<Scored> {
        let logprob = |logit: f32| (f64::from(logit) - logits.picked()[row].log_sum) as f32;
        let top = likeliest(logits, row, self.top_logprobs)?;
        let top_logprobs = top.into_iter().map(|(token, logit)| (token, logprob(logit))).collect();
        Ok(Scored { id: choice.token, logprob: logprob(choice.logit), top_logprobs })
    }

    fn push(&mut self, Scored { id, logprob, top_logprobs }: Scored) -> Result<Token> {
        self.tokens.push(id);
        self.sampler.accept(id);
        let ends_turn = self.eos_tokens.contains(&id);
        let mut is_over = ends_turn;
        if let Some(guide) = self.guide.as_mut().filter(|_| !ends_turn) {
            guide.accept(id)?;
            is_over = guide.is_complete();
        }
        let is_too_long = self.tokens.len() >= self.limit;
        let finish_reason =
            if is_over { Some(FinishReason::Stop) } else { is_too_long.then_some(FinishReason::Length) };
        let (text, prefill) = (String::new(), self.prefill.take());
        let mut token = Token { prompt: self.index, id, logprob, top_logprobs, text, prefill, finish_reason };
        if let Some(wording) = &mut self.wording {
            wording.complete(&mut token);
        }
        Ok(token)
    }
}
