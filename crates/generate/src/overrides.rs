//! Settings that one prompt, or one command line, puts in place of the model's.

use std::collections::BTreeMap;

use crate::Settings;

/// Changes to [`Settings`]. What is `None` stays as it is.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Overrides {
    /// The most tokens in the reply. It also lifts [`Settings::max_length`].
    pub max_tokens: Option<usize>,
    /// See [`Sampling::temperature`](crate::Sampling::temperature).
    pub temperature: Option<f32>,
    /// See [`Sampling::top_k`](crate::Sampling::top_k).
    pub top_k: Option<usize>,
    /// See [`Sampling::top_p`](crate::Sampling::top_p).
    pub top_p: Option<f32>,
    /// See [`Sampling::min_p`](crate::Sampling::min_p).
    pub min_p: Option<f32>,
    /// See [`Sampling::repetition_penalty`](crate::Sampling::repetition_penalty).
    pub repetition_penalty: Option<f32>,
    /// See [`Sampling::presence_penalty`](crate::Sampling::presence_penalty).
    pub presence_penalty: Option<f32>,
    /// See [`Sampling::frequency_penalty`](crate::Sampling::frequency_penalty).
    pub frequency_penalty: Option<f32>,
    /// More strings that end the reply.
    pub stop_strings: Vec<String>,
    /// A prompt with its own seed draws what it would draw alone, wherever it stands among the others.
    pub seed: Option<u64>,
    /// More of [`Sampling::logit_bias`](crate::Sampling::logit_bias).
    pub logit_bias: BTreeMap<u32, f32>,
    /// Whether the model's own end tokens leave the reply running.
    pub ignore_eos: bool,
    /// More ids that end the reply.
    pub stop_tokens: Vec<u32>,
    /// See [`Settings::top_logprobs`].
    pub top_logprobs: Option<usize>,
    /// Turns [`Settings::prompt_logprobs`] on.
    pub prompt_logprobs: bool,
    /// See [`Settings::thinking_budget`].
    pub thinking_budget: Option<usize>,
}

impl Overrides {
    /// `settings` with these changes.
    pub fn apply(&self, settings: &Settings) -> Settings {
        let mut settings = settings.clone();
        let sampling = &mut settings.sampling;
        for (setting, change) in [
            (&mut sampling.temperature, self.temperature),
            (&mut sampling.top_p, self.top_p),
            (&mut sampling.min_p, self.min_p),
            (&mut sampling.repetition_penalty, self.repetition_penalty),
            (&mut sampling.presence_penalty, self.presence_penalty),
            (&mut sampling.frequency_penalty, self.frequency_penalty),
        ] {
            *setting = change.unwrap_or(*setting);
        }
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling.logit_bias.extend(&self.logit_bias);
        if self.ignore_eos {
            settings.eos_tokens.clear();
        }
        settings.eos_tokens.extend(&self.stop_tokens);
        settings.top_logprobs = self.top_logprobs.unwrap_or(settings.top_logprobs);
        settings.prompt_logprobs |= self.prompt_logprobs;
        settings.thinking_budget = self.thinking_budget.or(settings.thinking_budget);
        if let Some(max_tokens) = self.max_tokens {
            settings.max_tokens = max_tokens;
            settings.max_length = None;
        }
        settings.stop_strings.extend(self.stop_strings.iter().cloned());
        settings.seed = self.seed.unwrap_or(settings.seed);
        settings
    }
}
