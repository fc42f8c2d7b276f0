//! Tokens on their way to those who asked. They are handed over while the device works on the next ones.

use std::collections::HashMap;

use sconce_runtime::{Error, ErrorKind, Result};

use super::wording::Wording;
use crate::Token;

/// Gets a request's tokens.
pub(crate) type OnToken = Box<dyn FnMut(Result<Token>) + Send>;

/// Sees to it that a request ends once, with its last token or with an error, however it is dropped.
pub(super) struct Recipient(Option<OnToken>);

impl Recipient {
    pub fn new(on_token: OnToken) -> Self {
        Self(Some(on_token))
    }

    pub fn send(&mut self, token: Result<Token>) {
        let is_last = !token.as_ref().is_ok_and(|token| token.finish_reason.is_none());
        if let Some(on_token) = &mut self.0 {
            on_token(token);
        }
        if is_last {
            self.0 = None;
        }
    }
}

impl Drop for Recipient {
    fn drop(&mut self) {
        if self.0.is_some() {
            self.send(Err(Error::new(ErrorKind::Cancelled, "the request was aborted, or its engine has stopped")));
        }
    }
}

#[derive(Default)]
pub(super) struct Outbox {
    /// With the wording, if that was left until now.
    recipients: HashMap<u64, (Recipient, Option<Wording>)>,
    pending: Vec<(u64, Result<Token>)>,
}

impl Outbox {
    pub fn open(&mut self, id: u64, recipient: Recipient, wording: Option<Wording>) {
        self.recipients.insert(id, (recipient, wording));
    }

    pub fn close(&mut self, id: u64) {
        self.recipients.remove(&id);
    }

    pub fn post(&mut self, id: u64, token: Result<Token>) {
        self.pending.push((id, token));
    }

    pub fn deliver(&mut self) {
        for (id, mut token) in self.pending.drain(..) {
            let Some((recipient, wording)) = self.recipients.get_mut(&id) else { continue };
            if let (Ok(token), Some(wording)) = (&mut token, wording) {
                wording.complete(token);
            }
            recipient.send(token);
            if recipient.0.is_none() {
                self.recipients.remove(&id);
            }
        }
    }

    /// Ends every request with `error`, after the tokens that it was owed.
    pub fn fail_all(&mut self, error: &Error) {
        self.deliver();
        for (_, (mut recipient, _)) in self.recipients.drain() {
            recipient.send(Err(error.clone()));
        }
    }
}
