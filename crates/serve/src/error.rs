//! Errors as OpenAI's clients read them. They retry a 429 and a 5xx, so a request's own fault must be neither.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use sconce_runtime::{Error, ErrorKind};
use serde_json::{Value, json};

/// A message may quote a value of the request, which may be huge.
const MAX_MESSAGE_BYTES: usize = 2000;

#[derive(Debug)]
pub(crate) struct ApiError {
    status: StatusCode,
    message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { status, message }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": null, "code": self.status.as_u16() } })
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Input => Self::bad_request(error.to_string()),
            // Here only the end of draining aborts a request whose client is still listening.
            ErrorKind::Cancelled => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "the server stopped before the reply ended")
            }
            ErrorKind::DeviceFault => {
                let error = error.within("the server lost its device").advise("Send the request again");
                Self::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string())
            }
            ErrorKind::OutOfMemory => Self::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let (name, value) = match self.status {
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => (header::RETRY_AFTER, "1"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}
