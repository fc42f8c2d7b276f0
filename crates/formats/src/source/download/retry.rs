//! Which failures are worth another attempt, and how long to wait for it.

use std::fmt::Display;
use std::time::{Duration, SystemTime};

use crate::{Error, Result};
use ureq::http::StatusCode;

use super::http::{Response, header};

/// Attempts in a row that may fail without a new byte.
const MAX_ATTEMPTS: u32 = 6;
/// Doubled after each of them.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// How long the Hub may ask one file to wait in all. Its rate limits count five minutes at a time.
const MAX_WAIT: Duration = Duration::from_secs(360);

const NO_NETWORK: &str = "Check the network and HF_ENDPOINT, or give a folder that holds the model";

/// Why one attempt failed.
pub(super) enum Failure {
    Final(Error),
    /// It may pass. The Hub may have said when.
    Passing(String, Option<Duration>),
}

impl Failure {
    pub fn lasting(cause: impl Display) -> Self {
        Self::Final(Error::failed(cause).advise(NO_NETWORK))
    }

    pub fn passing(cause: impl Display) -> Self {
        Self::Passing(cause.to_string(), None)
    }

    /// For a request or a read that had `limit` to make progress.
    pub fn of_transport(cause: ureq::Error, limit: Duration) -> Self {
        let is_tls = |cause: &std::io::Error| cause.get_ref().is_some_and(|inner| inner.is::<rustls::Error>());
        let untrusted = |cause: &dyn Display| {
            let advice = "If a proxy or a mirror has its own certificate authority, name its file in SSL_CERT_FILE";
            Self::Final(Error::failed(format!("TLS failed: {cause}")).advise(advice))
        };
        match cause {
            ureq::Error::Timeout(_) => Self::lasting(format!("the Hub was silent for {limit:.0?}")),
            ureq::Error::Rustls(cause) => untrusted(&cause),
            ureq::Error::Io(cause) if is_tls(&cause) => untrusted(&cause),
            ureq::Error::Io(cause) => Self::passing(cause),
            cause => Self::passing(cause),
        }
    }

    pub fn of_status(response: &Response) -> Self {
        let status = response.status();
        let cause = format!("the Hub answered {status}");
        if status.is_server_error() || matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT) {
            Self::Passing(cause, requested_wait(response))
        } else {
            Self::lasting(cause)
        }
    }
}

/// `Retry-After` in seconds or as a date, or else the `t` of the Hub's `RateLimit: "resolvers";r=0;t=55`.
fn requested_wait(response: &Response) -> Option<Duration> {
    let seconds = |text: &str| Duration::try_from_secs_f64(text.trim().parse().ok()?).ok();
    let date = |name| httpdate::parse_http_date(header(response, name)?).ok();
    if let Some(until) = date("retry-after") {
        return until.duration_since(date("date").unwrap_or_else(SystemTime::now)).ok();
    }
    let window = || {
        let limit = header(response, "ratelimit").filter(|_| response.status() == StatusCode::TOO_MANY_REQUESTS)?;
        limit.split(';').find_map(|field| field.trim().strip_prefix("t="))
    };
    seconds(header(response, "retry-after").or_else(window)?)
}

/// The failures of one file so far.
#[derive(Default)]
pub(super) struct Retries {
    in_a_row: u32,
    waited: Duration,
}

impl Retries {
    pub fn note_progress(&mut self) {
        self.in_a_row = 0;
    }

    /// Sleeps until the next attempt is due, or gives up.
    pub fn pause(&mut self, failure: Failure, notify: impl Fn(String)) -> Result<()> {
        let (cause, requested) = match failure {
            Failure::Final(error) => return Err(error),
            Failure::Passing(cause, requested) => (cause, requested),
        };
        let backoff = FIRST_PAUSE * 2u32.pow(self.in_a_row);
        self.in_a_row += 1;
        if self.in_a_row == MAX_ATTEMPTS {
            let advice = if requested.is_some() { "Try again later" } else { NO_NETWORK };
            return Err(Error::failed(format!("{cause}, in the last of {MAX_ATTEMPTS} attempts")).advise(advice));
        }
        if let Some(wait) = requested {
            let asked = format!("{cause} and asks to wait {} s", wait.as_secs());
            self.waited = self.waited.saturating_add(wait);
            if self.waited > MAX_WAIT {
                let error = Error::failed(format!("{asked}, and a file waits at most {} s", MAX_WAIT.as_secs()));
                return Err(error.advise("Try again later, or set HF_TOKEN for a higher rate limit"));
            }
            notify(asked);
        }
        std::thread::sleep(backoff.max(requested.unwrap_or_default()));
        Ok(())
    }
}
