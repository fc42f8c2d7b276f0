//! Times the real decoding loop, guard and sampling included.

use std::time::{Duration, Instant};

use sconce_models::qwen3::{Cache, Feed, Qwen3};
use sconce_runtime::{Error, Result, Rng};
use serde::Serialize;

use crate::generation::Job;
use crate::{Generation, Overrides, Settings};

/// A greedy generation from random prompts.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Bench {
    /// Sequences at once.
    pub batch: usize,
    /// Tokens in each prompt.
    pub prompt_tokens: usize,
    /// Tokens after each reply's first.
    pub new_tokens: usize,
    /// Timed runs, after one to warm up. The median counts.
    pub runs: usize,
}

/// What a [`Bench`] measured.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Speed {
    /// Until every sequence has its first token.
    pub first_token_ms: f64,
    /// The prompts' tokens over that time.
    pub prefill_tokens_per_s: f64,
    /// The tokens of all sequences from then on.
    pub decode_tokens_per_s: f64,
    /// The weights and the caches that decoding steps read, to compare with the memory's bandwidth.
    pub decode_gb_per_s: f64,
    /// The memory that the weights take.
    pub weights_gib: f64,
}

impl Default for Bench {
    fn default() -> Self {
        Self { batch: 1, prompt_tokens: 128, new_tokens: 128, runs: 3 }
    }
}

impl Bench {
    /// Runs it on `model`.
    pub fn run(&self, model: &Qwen3) -> Result<Speed> {
        let Self { batch, prompt_tokens, new_tokens, runs } = *self;
        let context = model.config().max_position_embeddings;
        if [batch, prompt_tokens, new_tokens, runs].contains(&0) || prompt_tokens.saturating_add(new_tokens) >= context
        {
            return Err(Error::input(format!(
                "a benchmark needs counts of at least 1 that fit the context of {context}"
            )));
        }
        model.require_cache_memory(batch.saturating_mul(prompt_tokens + new_tokens))?;
        let times = (0..=runs).map(|_| self.once(model)).collect::<Result<Vec<_>>>()?;
        let [prefill, decode_rate] = [0, 1].map(|figure| {
            let mut values: Vec<f64> = times[1..].iter().map(|times| times[figure]).collect();
            values.sort_by(f64::total_cmp);
            values[runs / 2]
        });
        let cache_bytes = batch * (prompt_tokens + new_tokens / 2) * model.cache_bytes_per_token();
        Ok(Speed {
            first_token_ms: 1e3 * prefill,
            prefill_tokens_per_s: (batch * prompt_tokens) as f64 / prefill,
            decode_tokens_per_s: decode_rate,
            decode_gb_per_s: (model.bytes_read(batch) + cache_bytes as f64) * decode_rate / batch as f64 / 1e9,
            weights_gib: model.weight_bytes() as f64 / f64::from(1 << 30),
        })
    }

    /// The calls and the time of each kernel in one decoding step on a GPU, slowest first. They are timed one by one, so
    /// they add up to more than a replayed step, in which they overlap.
    pub fn profile(&self, model: &Qwen3) -> Result<Vec<(String, usize, Duration)>> {
        // The first session takes the model's recorded step, so that the second has none to replay.
        let (_recorded, mut session, prompts) = (model.session(), model.session(), self.prompts(model));
        let mut caches: Vec<Cache> = prompts.iter().map(|_| Cache::default()).collect();
        for (cache, prompt) in caches.iter_mut().zip(&prompts) {
            prompt
                .chunks(4096)
                .try_for_each(|tokens| session.advance(&mut [Feed { cache, tokens }], true).map(drop))?;
        }
        let mut feeds: Vec<_> = caches.iter_mut().map(|cache| Feed { cache, tokens: &[0] }).collect();
        let mut kernels = model.runtime().profile(|| session.advance(&mut feeds, true).map(drop))?;
        kernels.sort_by_key(|(.., time)| std::cmp::Reverse(*time));
        Ok(kernels)
    }

    fn prompts(&self, model: &Qwen3) -> Vec<Vec<u32>> {
        let mut rng = Rng::new(0);
        let prompt = |_| (0..self.prompt_tokens).map(|_| rng.below(model.config().vocab_size) as u32).collect();
        (0..self.batch).map(prompt).collect()
    }

    /// The seconds of the prefill, and the tokens per second after it.
    fn once(&self, model: &Qwen3) -> Result<[f64; 2]> {
        let settings = Settings { max_tokens: self.new_tokens + 1, batch: self.batch, ..Settings::default() };
        let job = |(index, prompt)| Job::new(index, prompt, &Overrides::default(), &settings);
        let jobs = self.prompts(model).into_iter().enumerate().map(job).collect();
        let start = Instant::now();
        let mut generation = Generation::new(model, None, jobs, &settings, None)?;
        while let Some(token) = generation.next().transpose()?
            && token.prompt + 1 < self.batch
        {}
        let prefill = start.elapsed().as_secs_f64();
        let decoded = generation.try_fold(0, |count, token| token.map(|_| count + 1))?;
        Ok([prefill, f64::from(decoded) / (start.elapsed().as_secs_f64() - prefill)])
    }
}
