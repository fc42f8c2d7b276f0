//! `/tokenize` and `/detokenize`, with vLLM's fields.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State as Shared};
use sconce_generate::Tokenizer;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::intake::read_body;
use crate::state::State;

pub(crate) async fn tokenize(Shared(state): Shared<Arc<State>>, request: Request) -> Result<Json<Value>, ApiError> {
    read_body(&state, request, |mut fields, loaded| {
        let files = loaded.client.files();
        let tokens = if fields.has("messages") {
            files.prepare(&fields.into_request()?, &loaded.defaults)?.prompt
        } else {
            let missing = || ApiError::bad_request(r#"the request needs "prompt" or "messages""#);
            let text: String = fields.take("prompt")?.ok_or_else(missing)?;
            let has_bos = fields.take("add_special_tokens")?.unwrap_or(true);
            fields.refuse_the_rest()?;
            if has_bos { files.tokenizer().encode(&text) } else { files.tokenizer().encode_verbatim(&text) }?
        };
        Ok(Json(json!({ "count": tokens.len(), "max_model_len": loaded.context(), "tokens": tokens })))
    })
    .await
}

pub(crate) async fn detokenize(Shared(state): Shared<Arc<State>>, request: Request) -> Result<Json<Value>, ApiError> {
    read_body(&state, request, |mut fields, loaded| {
        let files = loaded.client.files();
        let missing = || ApiError::bad_request(r#"the request needs "tokens""#);
        let tokens: Vec<u32> = fields.take("tokens")?.ok_or_else(missing)?;
        fields.refuse_the_rest()?;
        let vocabulary = files.config().vocab_size;
        if let Some(token) = tokens.iter().find(|token| **token as usize >= vocabulary) {
            return Err(ApiError::bad_request(format!(
                "token {token} is outside the model's vocabulary of {vocabulary}"
            )));
        }
        Ok(Json(json!({ "prompt": spell(files.tokenizer(), &tokens) })))
    })
    .await
}

/// The text of `tokens`, with control tokens spelled out.
pub(crate) fn spell(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    let bytes: Vec<u8> = tokens.iter().flat_map(|id| tokenizer.token_bytes(*id)).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// A token as log-probabilities name it. No two are named alike, even if they are only parts of characters.
pub(crate) fn name(tokenizer: &Tokenizer, id: u32) -> String {
    match String::from_utf8(tokenizer.token_bytes(id)) {
        Ok(text) if text.is_empty() => format!("token_id:{id}"),
        Ok(text) => text,
        Err(invalid) => invalid.as_bytes().iter().fold("bytes:".into(), |name, byte| format!("{name}\\x{byte:02x}")),
    }
}
