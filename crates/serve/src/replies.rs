//! Takes a request for completions through the engine, and sends its replies whole or as events.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use axum::Json;
use axum::extract::{Request as HttpRequest, State as Shared};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use sconce_generate::{Prepared, Request, Token, Tokenizer};
use serde_json::{Value, json};
use tokio::sync::mpsc::{self, UnboundedReceiver};

use crate::error::ApiError;
use crate::intake::{Fields, off_thread, read_body};
use crate::state::{InFlight, Loaded, State};

/// Hints for OpenAI's own abuse monitoring and routing, which change no reply.
const LABELS: [&str; 3] = ["user", "safety_identifier", "prompt_cache_key"];

/// One of a response's `choices`, as one route writes it.
pub(crate) trait Choice: Sized + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    /// The requests in a body, each ready to run. There may be `most` replies to them all.
    fn read(fields: Fields, loaded: &Loaded, most: usize) -> Result<Vec<(Request, Prepared)>, ApiError>;

    fn new(request: &Request, prepared: &Prepared, tokenizer: &Tokenizer) -> Self;

    /// Whether the tokens that the engine makes for it are wanted.
    fn keeps_tokens(&self) -> bool {
        true
    }

    /// What its next `tokens` add, but for its `index`.
    fn write(&mut self, tokens: &[Token], is_streamed: bool) -> Value;
}

/// How a response is to be sent.
struct Delivery {
    is_streamed: bool,
    streams_usage: bool,
    has_token_ids: bool,
}

impl Delivery {
    fn take_from(fields: &mut Fields) -> Result<Self, ApiError> {
        let mut options = Fields(fields.take("stream_options")?.unwrap_or_default());
        let delivery = Self {
            is_streamed: fields.take("stream")?.unwrap_or(false),
            streams_usage: options.take("include_usage")?.unwrap_or(false),
            has_token_ids: fields.take("return_token_ids")?.unwrap_or(false),
        };
        options.refuse_the_rest()?;
        Ok(delivery)
    }
}

/// A response in the making. Dropping it, as a hang-up does, aborts its replies.
struct Replies<C> {
    delivery: Delivery,
    /// The fields that the response and each of its chunks begin with.
    head: Value,
    choices: Vec<C>,
    /// Each choice's prompt, until its ids have been sent.
    prompts: Vec<Option<Vec<u32>>>,
    /// Without a bound, so that the engine never waits for a client. `max_tokens` is one.
    tokens: UnboundedReceiver<sconce_runtime::Result<Token>>,
    /// Those that have not ended.
    in_flight: Vec<Option<InFlight>>,
    /// How many replies each prompt has.
    n: usize,
    prompt_tokens: usize,
    cached_tokens: usize,
    completion_tokens: usize,
}

pub(crate) async fn answer<C: Choice>(
    Shared(state): Shared<Arc<State>>,
    request: HttpRequest,
) -> Result<Response, ApiError> {
    let arrival = Instant::now();
    let most = state.options.engine.batch + state.options.queue;
    let (delivery, requests) = read_body(&state, request, move |mut fields, loaded| {
        let delivery = Delivery::take_from(&mut fields)?;
        for label in LABELS {
            fields.take::<String>(label)?;
        }
        fields.refuse(&["id"], r#"is not supported. Put it under "metadata""#)?;
        Ok((delivery, C::read(fields, loaded, most)?))
    })
    .await?;
    let replies = off_thread(move || Replies::<C>::submit(&state, delivery, requests, arrival)).await??;
    if replies.delivery.is_streamed { replies.stream().await } else { replies.collect().await }
}

impl<C: Choice> Replies<C> {
    fn submit(
        state: &Arc<State>,
        delivery: Delivery,
        requests: Vec<(Request, Prepared)>,
        arrival: Instant,
    ) -> Result<Self, ApiError> {
        let loaded = state.loaded()?;
        let Request { n, metadata, .. } = &requests[0].0;
        let mut places = state.take_places(requests.len() * n)?;
        let (sender, tokens) = mpsc::unbounded_channel();
        let mut head = json!({
            "id": format!("{}-{}", C::ID_PREFIX, random_name()),
            "object": if delivery.is_streamed { C::CHUNK_OBJECT } else { C::OBJECT },
            "created": now(),
            "model": state.options.model_name,
        });
        if let Some(metadata) = metadata {
            head["metadata"] = metadata.clone();
        }
        let mut replies = Self {
            delivery,
            head,
            choices: Vec::new(),
            prompts: Vec::new(),
            tokens,
            in_flight: Vec::new(),
            n: *n,
            prompt_tokens: requests.iter().map(|(_, prepared)| prepared.prompt.len()).sum(),
            cached_tokens: 0,
            completion_tokens: 0,
        };
        for (request, mut prepared) in requests {
            prepared.settings.seed = request.overrides.seed.unwrap_or_else(random);
            for choice in 0..request.n {
                let index = replies.choices.len();
                let sender = sender.clone();
                let place = places.split(1);
                let mut timer = state.metrics.timer(arrival);
                let on_token = move |token: sconce_runtime::Result<Token>| {
                    let _held_until_it_ends = &place;
                    timer.observe(&token);
                    let numbered = token.map(|mut token| {
                        token.prompt = index;
                        token
                    });
                    sender.send(numbered).ok();
                };
                let handle =
                    loaded.client.submit_with(0, prepared.prompt.clone(), &prepared.settings_of(choice), on_token)?;
                replies.in_flight.push(Some(state.track(handle)));
                replies.choices.push(C::new(&request, &prepared, loaded.client.files().tokenizer()));
                replies.prompts.push(replies.delivery.has_token_ids.then(|| prepared.prompt.clone()));
            }
        }
        Ok(replies)
    }

    /// The next token of any choice, or `None` once all have ended.
    async fn next(&mut self) -> Result<Option<Token>, ApiError> {
        let Some(token) = self.tokens.recv().await.transpose()? else { return Ok(None) };
        self.completion_tokens += usize::from(self.choices[token.prompt].keeps_tokens());
        if let Some(prefill) = token.prefill.as_ref().filter(|_| token.prompt.is_multiple_of(self.n)) {
            self.cached_tokens += prefill.cached_tokens;
        }
        if token.finish_reason.is_some() {
            self.in_flight[token.prompt] = None;
        }
        Ok(Some(token))
    }

    fn choice(&mut self, index: usize, tokens: &[Token]) -> Value {
        let mut choice = self.choices[index].write(tokens, self.delivery.is_streamed);
        choice["index"] = index.into();
        if self.delivery.has_token_ids {
            let kept = if self.choices[index].keeps_tokens() { tokens } else { &[] };
            choice["token_ids"] = kept.iter().map(|token| token.id).collect();
        }
        if let Some(prompt) = self.prompts[index].take() {
            choice["prompt_token_ids"] = prompt.into();
        }
        choice
    }

    fn object(&self, choices: Vec<Value>, has_usage: bool) -> Value {
        let mut object = self.head.clone();
        object["choices"] = choices.into();
        if has_usage {
            object["usage"] = json!({
                "prompt_tokens": self.prompt_tokens,
                "completion_tokens": self.completion_tokens,
                "total_tokens": self.prompt_tokens + self.completion_tokens,
                "prompt_tokens_details": { "cached_tokens": self.cached_tokens },
            });
        }
        object
    }

    async fn collect(mut self) -> Result<Response, ApiError> {
        let mut tokens = vec![Vec::new(); self.choices.len()];
        while let Some(token) = self.next().await? {
            tokens[token.prompt].push(token);
        }
        off_thread(move || {
            let choices = tokens.iter().enumerate().map(|(index, tokens)| self.choice(index, tokens)).collect();
            Json(self.object(choices, true)).into_response()
        })
        .await
    }

    /// The status waits for the first token, so that a request that fails before it can be retried as a whole.
    async fn stream(mut self) -> Result<Response, ApiError> {
        let first = self.next().await?.map(|token| self.chunk(token));
        let rest = stream::unfold(Some(self), async |replies| {
            let mut replies = replies?;
            Some(match replies.next().await {
                Ok(Some(token)) => (vec![replies.chunk(token)], Some(replies)),
                Ok(None) => {
                    let usage = replies.delivery.streams_usage.then(|| replies.object(Vec::new(), true).to_string());
                    (usage.into_iter().chain(["[DONE]".into()]).collect(), None)
                }
                Err(error) => (vec![error.body().to_string(), "[DONE]".into()], None),
            })
        });
        let data = stream::iter(first).chain(rest.flat_map(stream::iter));
        let events = Sse::new(data.map(|data| Ok::<_, Infallible>(Event::default().data(data))));
        // Or nginx would hold the events back.
        Ok(([("x-accel-buffering", "no")], events.keep_alive(KeepAlive::default())).into_response())
    }

    fn chunk(&mut self, token: Token) -> String {
        let choice = self.choice(token.prompt, &[token]);
        self.object(vec![choice], false).to_string()
    }
}

fn random() -> u64 {
    RandomState::new().hash_one(())
}

pub(crate) fn random_name() -> String {
    format!("{:016x}{:016x}", random(), random())
}

/// In seconds of Unix time.
pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
