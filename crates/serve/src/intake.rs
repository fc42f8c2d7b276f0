//! Reads a request's body, within the limits on its size and time.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use sconce_generate::Overrides;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::ApiError;
use crate::state::{Loaded, State};

/// A million tokens fit, as text or as ids.
pub(crate) const MAX_BODY_BYTES: usize = 8 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// These are copied for each reply, or gone through for each token.
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_BIASES: usize = 4096;
const MAX_METADATA_BYTES: usize = 16 << 10;

/// The keys of a body that have not been read yet.
pub(crate) struct Fields(pub Map<String, Value>);

impl Fields {
    /// A key that is null counts as absent.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, ApiError> {
        let value = self.0.shift_remove(key).unwrap_or_default();
        serde_json::from_value(value).map_err(|cause| ApiError::bad_request(format!("{key:?}: {cause}")))
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(|value| !value.is_null())
    }

    /// Refuses the first of `keys` that it has.
    pub fn refuse(&self, keys: &[&str], why: &str) -> Result<(), ApiError> {
        keys.iter().find(|key| self.has(key)).map_or(Ok(()), |key| Err(ApiError::bad_request(format!("{key:?} {why}"))))
    }

    /// Reads all that is left as a request for replies.
    pub fn into_request(self) -> Result<sconce_generate::Request, ApiError> {
        let request = sconce_generate::Request::from_json(self.0)?;
        let Overrides { stop_strings, stop_tokens, logit_bias, .. } = &request.overrides;
        let metadata = request.metadata.as_ref().map_or(0, |metadata| metadata.to_string().len());
        for (what, size, most) in [
            (r#"strings in "stop""#, stop_strings.len(), MAX_STOPS),
            (r#"bytes in a string of "stop""#, stop_strings.iter().map(String::len).max().unwrap_or(0), MAX_STOP_BYTES),
            (r#""stop_token_ids""#, stop_tokens.len(), MAX_STOPS),
            (r#"tokens in "logit_bias""#, logit_bias.len(), MAX_BIASES),
            (r#"bytes of "metadata""#, metadata, MAX_METADATA_BYTES),
        ] {
            if size > most {
                return Err(ApiError::bad_request(format!("there are {size} {what}, and the limit is {most}")));
            }
        }
        Ok(request)
    }

    pub fn refuse_the_rest(&self) -> Result<(), ApiError> {
        self.refuse(&self.0.keys().map(String::as_str).collect::<Vec<_>>(), "is not supported")
    }
}

/// Gives the body of `request` to `read`, on a thread where that may take a while.
pub(crate) async fn read_body<T: Send + 'static>(
    state: &Arc<State>,
    request: Request,
    read: impl FnOnce(Fields, &Loaded) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let is_json = declares_json(&request);
    // The body is read even if the request will be refused, or a client that is still sending gets a reset for an answer.
    let bytes = receive(request).await?;
    // A web page cannot send this type to another site unasked, so it cannot use a server on its visitor's machine.
    if !is_json {
        return Err(ApiError::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "send the header `Content-Type: application/json`",
        ));
    }
    let loaded = state.loaded()?;
    let place = state.take_places(1)?;
    let turn = state.preparing.clone().acquire_owned().await;
    off_thread(move || {
        let _turn = turn;
        let json = serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes));
        let json = json.map_err(|cause| ApiError::bad_request(format!("the body is not a JSON object: {cause}")))?;
        let mut fields = Fields(json);
        // With one model, any name is its name.
        fields.take::<String>("model")?;
        let read = read(fields, &loaded);
        drop(place);
        read
    })
    .await?
}

pub(crate) async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
    let failed = |_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the request met an internal error");
    tokio::task::spawn_blocking(work).await.map_err(failed)
}

fn declares_json(request: &Request) -> bool {
    let declared = request.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    declared
        .and_then(|text| text.split(';').next())
        .is_some_and(|kind| kind.trim().eq_ignore_ascii_case("application/json"))
}

async fn receive(request: Request) -> Result<Bytes, ApiError> {
    match tokio::time::timeout(BODY_TIMEOUT, Bytes::from_request(request, &())).await {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(refusal)) if refusal.status() == StatusCode::PAYLOAD_TOO_LARGE => {
            Err(ApiError::new(refusal.status(), format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20)))
        }
        Ok(Err(refusal)) => Err(ApiError::new(refusal.status(), refusal.body_text())),
        Err(_) => {
            Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body took over {BODY_TIMEOUT:?} to come")))
        }
    }
}
