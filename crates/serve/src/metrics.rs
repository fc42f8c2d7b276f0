//! Prometheus metrics. Those that vLLM has too carry its names, which dashboards and gateways know.

use std::sync::Once;
use std::time::Instant;

use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use sconce_generate::{FinishReason, Token};
use sconce_runtime::supervised::{self, Message};
use sconce_runtime::{ErrorKind, Result};

use crate::state::Loaded;

pub(crate) struct Metrics {
    model_name: String,
    replies: ReplyMetrics,
}

/// Clones count together.
#[derive(Clone)]
struct ReplyMetrics {
    first_token: Histogram,
    between_tokens: Histogram,
    whole_reply: Histogram,
    endings: Family<[(&'static str, &'static str); 1], Counter>,
}

/// Times one reply.
pub(crate) struct Timer {
    metrics: ReplyMetrics,
    arrival: Instant,
    last_token: Option<Instant>,
}

impl Metrics {
    pub fn new(model_name: &str) -> Self {
        // From a millisecond to 17 minutes.
        let seconds = || Histogram::new(exponential_buckets(0.001, 2.0, 21));
        let replies = ReplyMetrics {
            first_token: seconds(),
            between_tokens: seconds(),
            whole_reply: seconds(),
            endings: Family::default(),
        };
        // The library writes a label as it is.
        let model_name = model_name.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        Self { model_name, replies }
    }

    pub fn timer(&self, arrival: Instant) -> Timer {
        Timer { metrics: self.replies.clone(), arrival, last_token: None }
    }

    /// The engine's and the runtime's figures are there only while a model is `loaded`.
    pub fn text(&self, loaded: Option<&Loaded>) -> String {
        let mut registry = Registry::with_labels([("model_name".into(), self.model_name.clone().into())].into_iter());
        let ReplyMetrics { first_token, between_tokens, whole_reply, endings } = self.replies.clone();
        registry.register("vllm:time_to_first_token_seconds", "From a request to its first token", first_token);
        registry.register("vllm:inter_token_latency_seconds", "From one token to the next", between_tokens);
        registry.register("vllm:e2e_request_latency_seconds", "From a request to its last token", whole_reply);
        registry.register("vllm:request_success", "Replies that have ended, by their reason", endings);
        if let Some(loaded) = loaded {
            register_state(&mut registry, loaded);
        }
        let mut text = String::new();
        // Writing to a string cannot fail.
        prometheus_client::encoding::text::encode(&mut text, &registry).ok();
        text
    }
}

fn register_state(registry: &mut Registry, Loaded { client, runtime, .. }: &Loaded) {
    let stats = client.stats();
    let report = runtime.report();
    let usage = stats.used_cache_tokens as f64 / stats.cache_tokens as f64;
    for (name, help, value) in [
        ("vllm:num_requests_running", "Replies in the batch", stats.running as f64),
        ("vllm:num_requests_waiting", "Replies in the queue", stats.waiting as f64),
        ("vllm:kv_cache_usage_perc", "The share of the cache that running replies have, from 0 to 1", usage),
        ("sconce:kv_cache_tokens", "The tokens that the cache can hold", stats.cache_tokens as f64),
        ("sconce:pinned_modules", "Modules that compute in f32 or TF32", report.pinned.len() as f64),
    ] {
        registry.register(name, help, ConstGauge::new(value));
    }
    for (name, help, value) in [
        ("vllm:prompt_tokens", "Tokens of prompts", stats.prompt_tokens),
        ("vllm:generation_tokens", "Tokens of replies", stats.generated_tokens),
        ("vllm:prefix_cache_queries", "Tokens of prompts that were looked for in the cache", stats.prompt_tokens),
        ("vllm:prefix_cache_hits", "Tokens of prompts that were in the cache", stats.cached_prompt_tokens),
        ("vllm:num_preemptions", "Times that a reply gave its pages up", stats.preemptions),
        (
            "sconce:fallbacks",
            "Steps down the ladder, and wrong products that were redone",
            report.fallbacks.len() as u64,
        ),
        ("sconce:late_faults", "Kernels that failed after passing their probe", runtime.late_faults()),
        ("sconce:restarts", "Times that the server was started again", report.restarts.into()),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
}

impl Timer {
    pub fn observe(&mut self, token: &Result<Token>) {
        let ending = match token {
            Ok(token) => {
                let now = Instant::now();
                match self.last_token.replace(now) {
                    Some(last) => self.metrics.between_tokens.observe((now - last).as_secs_f64()),
                    None => self.metrics.first_token.observe((now - self.arrival).as_secs_f64()),
                }
                let Some(reason) = token.finish_reason else { return };
                self.metrics.whole_reply.observe((now - self.arrival).as_secs_f64());
                // A process that has finished a reply has earned its supervisor's patience anew.
                static PROGRESS: Once = Once::new();
                PROGRESS.call_once(|| supervised::send(&Message::Progress));
                if reason == FinishReason::Length { "length" } else { "stop" }
            }
            Err(error) if error.kind() == ErrorKind::Cancelled => "abort",
            Err(_) => "error",
        };
        self.metrics.endings.get_or_create(&[("finished_reason", ending)]).inc();
    }
}
