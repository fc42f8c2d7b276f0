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
    let entry = Entry::Token { prompt: token.prompt, id: token.id, logprob: token.logprob };
    supervised::send(&Message::Output(serde_json::json!(entry)));
}

/// The ids and log-probabilities among `entries`.
pub fn tokens_of(entries: &[Entry]) -> Vec<(u32, f32)> {
    let token = |entry: &Entry| if let Entry::Token { id, logprob, .. } = *entry { Some((id, logprob)) } else { None };
    entries.iter().filter_map(token).collect()
}

/// What the job's earlier processes recorded.
pub fn earlier() -> Result<Vec<Entry>> {
    supervised::journal().iter().map(|entry| Entry::deserialize(entry).map_err(Error::failed)).collect()
}

/// The text that they began with, if they did.
pub fn earlier_input() -> Result<Option<String>> {
    let first = supervised::journal().first().map(Entry::deserialize).transpose().map_err(Error::failed)?;
    Ok(if let Some(Entry::Input(text)) = first { Some(text) } else { None })
}

pub fn is_restart() -> bool {
    supervised::restarts() > 0
}
