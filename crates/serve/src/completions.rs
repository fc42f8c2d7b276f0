//! `/v1/completions`.

use sconce_generate::{FinishReason, Prepared, Prompt, Request, Token, Tokenizer};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::error::ApiError;
use crate::intake::Fields;
use crate::replies;
use crate::state::Loaded;
use crate::tokens::{name, spell};

/// OpenAI's default for this route.
const MAX_TOKENS: usize = 16;
const CHAT_KEYS: [&str; 7] = [
    "messages",
    "tools",
    "documents",
    "chat_template_kwargs",
    "enable_thinking",
    "add_generation_prompt",
    "reasoning_effort",
];

pub(crate) struct Choice {
    tokenizer: Tokenizer,
    has_logprobs: bool,
    /// The prompt's text and its first token, until they have been written.
    echo: Option<(String, u32)>,
    /// Whether only the prompt is wanted. The engine makes a token all the same.
    is_echo_only: bool,
    /// The characters of the tokens so far.
    offset: usize,
}

#[derive(Default, Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    text_offset: Vec<usize>,
}

impl replies::Choice for Choice {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;

    fn read(mut fields: Fields, loaded: &Loaded, most: usize) -> Result<Vec<(Request, Prepared)>, ApiError> {
        fields.refuse(&CHAT_KEYS, "belongs to /v1/chat/completions")?;
        let prompts = take_prompts(&mut fields)?;
        // The settings are read once, around a prompt that stands in for the real ones.
        fields.0.insert("prompt".into(), json!([]));
        let shared = fields.into_request()?;
        if prompts.len() * shared.n > most {
            let replies = prompts.len() * shared.n;
            return Err(ApiError::bad_request(format!(
                "the request is for {replies} replies, and the limit is {most}"
            )));
        }
        let mut defaults = loaded.defaults.clone();
        defaults.raw = true;
        defaults.settings.max_tokens = defaults.settings.max_tokens.min(MAX_TOKENS);
        let mut runnable = shared.clone();
        if is_echo_only(&shared) {
            runnable.overrides.max_tokens = Some(1);
        }
        let mut requests = Vec::new();
        for prompt in prompts {
            runnable.prompt = prompt.clone();
            let prepared = loaded.client.files().prepare(&runnable, &defaults)?;
            // The grammar is compiled for the first prompt only.
            if runnable.schema.take().is_some() {
                defaults.settings.grammar.clone_from(&prepared.settings.grammar);
            }
            let mut request = Request::new(prompt);
            request.overrides.clone_from(&shared.overrides);
            request.n = shared.n;
            request.echo = shared.echo;
            requests.push((request, prepared));
        }
        requests[0].0.metadata = shared.metadata;
        Ok(requests)
    }

    fn new(request: &Request, prepared: &Prepared, tokenizer: &Tokenizer) -> Self {
        let text = || match &request.prompt {
            Prompt::Text(text) => text.clone(),
            _ => spell(tokenizer, &prepared.prompt),
        };
        Self {
            tokenizer: tokenizer.clone(),
            has_logprobs: request.overrides.top_logprobs.is_some(),
            echo: request.echo.then(|| (text(), prepared.prompt[0])),
            is_echo_only: is_echo_only(request),
            offset: 0,
        }
    }

    fn keeps_tokens(&self) -> bool {
        !self.is_echo_only
    }

    fn write(&mut self, tokens: &[Token], _: bool) -> Value {
        let mut text = String::new();
        let mut logprobs = Logprobs::default();
        if let Some((prompt, first)) = self.echo.take() {
            text = prompt;
            self.add(&mut logprobs, first, None);
            for scored in tokens.iter().flat_map(|token| &token.prefill).flat_map(|prefill| &prefill.logprobs) {
                self.add(&mut logprobs, scored.id, Some((scored.logprob, &scored.top_logprobs)));
            }
        }
        let mut finish_reason = Some(FinishReason::Length);
        for token in if self.is_echo_only { &[] } else { tokens } {
            text += &token.text;
            self.add(&mut logprobs, token.id, Some((token.logprob, &token.top_logprobs)));
            finish_reason = token.finish_reason;
        }
        json!({ "text": text, "logprobs": self.has_logprobs.then_some(logprobs), "finish_reason": finish_reason })
    }
}

impl Choice {
    /// Nothing predicts a prompt's first token, so that has no `scores`.
    fn add(&mut self, logprobs: &mut Logprobs, id: u32, scores: Option<(f32, &[(u32, f32)])>) {
        if !self.has_logprobs {
            return;
        }
        let named = |&(id, logprob): &(u32, f32)| (name(&self.tokenizer, id), logprob.into());
        logprobs.tokens.push(name(&self.tokenizer, id));
        logprobs.token_logprobs.push(scores.map(|(logprob, _)| logprob));
        logprobs
            .top_logprobs
            .push(scores.map(|(logprob, top)| top.iter().chain([&(id, logprob)]).map(named).collect()));
        logprobs.text_offset.push(self.offset);
        let begins_a_character = |byte: &&u8| !(0x80..0xc0).contains(*byte);
        self.offset += self.tokenizer.token_bytes(id).iter().filter(begins_a_character).count();
    }
}

fn is_echo_only(request: &Request) -> bool {
    request.echo && request.overrides.max_tokens == Some(0)
}

/// `prompt` is a text, a list of ids, or a list of either.
fn take_prompts(fields: &mut Fields) -> Result<Vec<Prompt>, ApiError> {
    let prompts = match fields.take("prompt")?.ok_or_else(|| ApiError::bad_request(r#"the request needs "prompt""#))? {
        Value::Array(list) if list.first().is_some_and(|first| !first.is_number()) => list,
        one => vec![one],
    };
    let read = |prompt| match prompt {
        Value::String(text) => Ok(Prompt::Text(text)),
        ids => serde_json::from_value(ids).map(Prompt::Tokens).map_err(|cause| {
            ApiError::bad_request(format!(
                r#""prompt" must be a text, a list of token ids, or a list of those: {cause}"#
            ))
        }),
    };
    prompts.into_iter().map(read).collect()
}
