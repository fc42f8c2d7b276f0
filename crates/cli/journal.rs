//! What a job has taken in or given out, so that after a restart none of it is lost or repeated.

use sconce::generate::Token;
use sconce::runtime::supervised::{self, Message};
use sconce::{Error, Result};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Entry {
    /// Text from standard input.
    Input(String),
    Token {
        prompt: usize,
        id: u32,
        logprob: f32,
    },
    /// The user stopped a reply.
    Cancelled,
}

pub fn record(entry: &Entry) {
    supervised::send(&Message::Journal(serde_json::json!(entry)));
}

pub fn record_token(token: &Token) {
    record(&Entry::Token { prompt: token.prompt, id: token.id, logprob: token.logprob });
    supervised::send(&Message::Progress);
}

/// What the job's earlier processes recorded.
pub fn earlier() -> Result<Vec<Entry>> {
    supervised::journal().iter().map(|entry| Entry::deserialize(entry).map_err(Error::failed)).collect()
}

pub fn is_restart() -> bool {
    supervised::restarts() > 0
}
