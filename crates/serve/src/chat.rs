//! `/v1/chat/completions`.

use sconce_generate::{FinishReason, Prepared, ReplyParser, Request, Token, Tokenizer, ToolCall};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::intake::Fields;
use crate::replies::{self, random_name};
use crate::state::Loaded;
use crate::tokens::name;

pub(crate) struct Choice {
    parser: ReplyParser,
    /// If log-probabilities were asked for.
    tokenizer: Option<Tokenizer>,
    has_begun: bool,
    calls: usize,
}

impl replies::Choice for Choice {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    fn read(mut fields: Fields, loaded: &Loaded, _: usize) -> Result<Vec<(Request, Prepared)>, ApiError> {
        fields.refuse(&["prompt"], r#"belongs to /v1/completions. This route takes "messages""#)?;
        if !fields.has("messages") {
            return Err(ApiError::bad_request(r#"the request needs "messages""#));
        }
        let messages = fields.0.get_mut("messages").and_then(Value::as_array_mut);
        messages.into_iter().flatten().for_each(restore_arguments);
        let request = fields.into_request()?;
        if request.echo {
            return Err(ApiError::bad_request(r#""echo" belongs to /v1/completions"#));
        }
        let prepared = loaded.client.files().prepare(&request, &loaded.defaults)?;
        Ok(vec![(request, prepared)])
    }

    fn new(request: &Request, prepared: &Prepared, tokenizer: &Tokenizer) -> Self {
        let tokenizer = request.overrides.top_logprobs.map(|_| tokenizer.clone());
        Self { parser: prepared.parser.clone(), tokenizer, has_begun: false, calls: 0 }
    }

    fn write(&mut self, tokens: &[Token], is_streamed: bool) -> Value {
        let ending = tokens.last().and_then(|token| token.finish_reason);
        let parts = self.parser.push(&tokens.iter().map(|token| token.text.as_str()).collect::<String>(), ending);
        let mut message = json!({});
        if !std::mem::replace(&mut self.has_begun, true) {
            let only_calls = !is_streamed && !parts.tool_calls.is_empty();
            message = json!({ "role": "assistant", "content": if only_calls { None } else { Some("") } });
        }
        if !parts.answer.is_empty() {
            message["content"] = parts.answer.into();
        }
        if !parts.reasoning.is_empty() {
            // Qwen-Agent reads the first, and vLLM's clients the second.
            message["reasoning_content"] = parts.reasoning.clone().into();
            message["reasoning"] = parts.reasoning.into();
        }
        if !parts.tool_calls.is_empty() {
            message["tool_calls"] = parts.tool_calls.iter().map(|call| self.call(call, is_streamed)).collect();
        }
        let finish_reason =
            if ending == Some(FinishReason::Stop) && self.calls > 0 { json!("tool_calls") } else { json!(ending) };
        let logprobs = self.tokenizer.as_ref().map(|tokenizer| logprobs(tokenizer, tokens));
        let key = if is_streamed { "delta" } else { "message" };
        json!({ key: message, "logprobs": logprobs, "finish_reason": finish_reason })
    }
}

impl Choice {
    /// A call comes in one piece, since clients join whatever strings they are sent under one index.
    fn call(&mut self, call: &ToolCall, is_streamed: bool) -> Value {
        let mut json = json!({ "id": format!("call_{}", random_name()), "type": "function", "function": call });
        if is_streamed {
            json["index"] = self.calls.into();
        }
        self.calls += 1;
        json
    }
}

/// Clients send a call's arguments back as text, and templates expect the object.
fn restore_arguments(message: &mut Value) {
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(arguments) = call.pointer_mut("/function/arguments")
            && let Some(Ok(object @ Value::Object(_))) = arguments.as_str().map(serde_json::from_str)
        {
            *arguments = object;
        }
    }
}

fn logprobs(tokenizer: &Tokenizer, tokens: &[Token]) -> Value {
    let entry = |id: u32, logprob: f32| json!({ "token": name(tokenizer, id), "logprob": logprob, "bytes": tokenizer.token_bytes(id) });
    let with_alternatives = |token: &Token| {
        let mut chosen = entry(token.id, token.logprob);
        chosen["top_logprobs"] = token.top_logprobs.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
        chosen
    };
    json!({ "content": tokens.iter().map(with_alternatives).collect::<Value>() })
}
