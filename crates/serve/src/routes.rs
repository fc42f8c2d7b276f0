//! The routes, and the key that guards them.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request, State as Shared};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;

use crate::error::ApiError;
use crate::intake::MAX_BODY_BYTES;
use crate::replies::{answer, now};
use crate::state::State;
use crate::{chat, completions, tokens};

pub(crate) fn router(state: Arc<State>) -> Router {
    let not_found = async |uri: Uri| {
        let problem = format!("there is no route {:?}. An OpenAI client's base URL ends in /v1", uri.path());
        ApiError::new(StatusCode::NOT_FOUND, problem)
    };
    let wrong_method = async |method: Method, uri: Uri| {
        ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{:?} does not take {method}", uri.path()))
    };
    Router::new()
        .route("/v1/chat/completions", post(answer::<chat::Choice>))
        .route("/v1/completions", post(answer::<completions::Choice>))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/metrics", get(metrics))
        .route_layer(middleware::from_fn_with_state(state.clone(), require_key))
        .route("/health", get(health))
        .fallback(not_found)
        .method_not_allowed_fallback(wrong_method)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(state)
}

async fn require_key(Shared(state): Shared<Arc<State>>, request: Request, next: Next) -> Response {
    let is_right = |key: &String| {
        let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        given.is_some_and(|(scheme, given)| {
            scheme.eq_ignore_ascii_case("bearer") && given.trim().as_bytes().ct_eq(key.as_bytes()).into()
        })
    };
    if state.options.api_key.as_ref().is_none_or(is_right) {
        return next.run(request).await;
    }
    let problem = "the API key is missing or wrong. Send `Authorization: Bearer KEY`";
    ApiError::new(StatusCode::UNAUTHORIZED, problem).into_response()
}

async fn health(Shared(state): Shared<Arc<State>>) -> Result<Json<Value>, ApiError> {
    state.loaded().map(|_| Json(json!({ "status": "ok" })))
}

async fn model(Shared(state): Shared<Arc<State>>) -> Result<Json<Value>, ApiError> {
    let context = state.loaded()?.context();
    let id = &state.options.model_name;
    Ok(Json(json!({ "id": id, "object": "model", "created": now(), "owned_by": "sconce", "max_model_len": context })))
}

async fn models(state: Shared<Arc<State>>) -> Result<Json<Value>, ApiError> {
    Ok(Json(json!({ "object": "list", "data": [model(state).await?.0] })))
}

async fn metrics(Shared(state): Shared<Arc<State>>) -> Response {
    let text = state.metrics.text(state.loaded().ok().as_deref());
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response()
}
