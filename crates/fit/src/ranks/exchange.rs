//! The one operation that every decision is made of: each rank sends rank 0 a value or an error, and gets all of them back.
//!
//! An error fits any exchange. So a rank that fails need not know where the others are: its error answers whatever they
//! ask next.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use sconce_runtime::supervised::Period;
use sconce_runtime::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::launch::Launch;
use super::reducer::Engine;
use super::tcp::Tcp;

/// The others wait this much longer than rank 0, which can name the rank that is to blame.
pub(super) const GRACE: Duration = Duration::from_secs(2);

/// Carries whole messages between rank 0 and each of the others.
pub(super) trait Link: Send + Sync {
    /// `None` if `deadline` passed.
    fn send(&self, to: usize, message: Vec<u8>, deadline: Instant) -> Result<Option<()>>;
    /// `None` if `deadline` passed.
    fn receive(&self, from: usize, deadline: Instant) -> Result<Option<Vec<u8>>>;
    /// Called when every rank is known to be leaving.
    fn close(&self, _deadline: Instant) {}
}

/// Errors that no retry cures come first, so that they win over those that one might.
const KINDS: [ErrorKind; 9] = [
    ErrorKind::Failed,
    ErrorKind::Input,
    ErrorKind::NoSafeRoute,
    ErrorKind::DeviceFault,
    ErrorKind::NonFinite,
    ErrorKind::Cancelled,
    ErrorKind::OutOfMemory,
    ErrorKind::LaunchLimit,
    ErrorKind::GradientOverflow,
];
const FIRST_CURABLE: usize = 6;

#[derive(PartialEq, Serialize, Deserialize)]
struct Failure {
    /// Whether the rank will take no further part.
    is_final: bool,
    /// An index into [`KINDS`].
    kind: usize,
    message: String,
}

type Answer = Result<Value, Failure>;

#[derive(Clone)]
enum Standing {
    InStep,
    /// The last exchange gave every rank an error, so none needs to be told of it again.
    Failing,
    Ended(Error),
    CutOff(Error),
}

pub(super) struct Group {
    pub(super) launch: Launch,
    pub(super) timeout: Duration,
    /// What sums tensors on the CPU.
    pub(super) host_engine: Option<Arc<dyn Engine>>,
    link: Arc<dyn Link>,
    standing: Mutex<Standing>,
}

impl Group {
    pub(super) fn join(launch: Launch, timeout: Duration) -> Result<Self> {
        // Far enough away to be never, and near enough to add to an instant.
        let timeout = timeout.min(Duration::from_secs(u32::MAX.into()));
        let (link, host_engine): (Arc<dyn Link>, Option<Arc<dyn Engine>>) = match launch.has_mpi() {
            #[cfg(feature = "mpi")]
            true => {
                let mpi = Arc::new(super::mpi::Mpi::start(&launch, timeout)?);
                (mpi.clone(), Some(mpi))
            }
            _ => (Arc::new(Tcp::meet(&launch, timeout)?), None),
        };
        Ok(Self { launch, timeout, host_engine, link, standing: Mutex::new(Standing::InStep) })
    }

    fn standing(&self) -> MutexGuard<'_, Standing> {
        self.standing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn is_cut_off(&self) -> bool {
        matches!(*self.standing(), Standing::CutOff(_))
    }

    /// Gives the others up, since it is no longer known where they stand. The error is one that nobody retries.
    pub(super) fn cut_off(&self, error: Error) -> Error {
        let error = if error.kind() == ErrorKind::DeviceFault { error } else { Error::failed(error) };
        *self.standing() = Standing::CutOff(error.clone());
        error
    }

    /// For `who`, which kept this rank waiting too long.
    pub(super) fn silence(&self, who: &str) -> Error {
        Error::failed(format!("{who} has not answered for {} s", self.timeout.as_secs_f64()))
            .advise("It has died or hangs. If it is only slow, raise `--rank-timeout`")
    }

    pub(super) fn forget_failure(&self) {
        let mut standing = self.standing();
        if let Standing::Failing = *standing {
            *standing = Standing::InStep;
        }
    }

    /// Tells the others of `error` unless it came from an exchange, and returns the error that all ranks now have.
    pub(super) fn fail(&self, error: Error, is_final: bool) -> Error {
        let standing = self.standing().clone();
        match standing {
            Standing::InStep => {
                let kind = KINDS.iter().position(|kind| *kind == error.kind()).unwrap_or_default();
                let failure = Failure { is_final, kind, message: error.to_string() };
                match self.trade(Err(failure), Vec::new()) {
                    Err(shared) if !self.is_cut_off() => shared,
                    _ => error,
                }
            }
            Standing::Failing if is_final => {
                *self.standing() = Standing::Ended(error.clone());
                error
            }
            _ => error,
        }
    }

    pub(super) fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        attachment: Vec<u8>,
    ) -> Result<(Vec<T>, Vec<Vec<u8>>)> {
        let (values, attachments) = self.trade(Ok(serde_json::to_value(value).map_err(Error::failed)?), attachment)?;
        let values = values.into_iter().map(serde_json::from_value).collect::<Result<_, _>>();
        Ok((values.map_err(|cause| self.cut_off(out_of_step(cause)))?, attachments))
    }

    fn trade(&self, answer: Answer, attachment: Vec<u8>) -> Result<(Vec<Value>, Vec<Vec<u8>>)> {
        if let Standing::Ended(error) | Standing::CutOff(error) = &*self.standing() {
            return Err(error.clone());
        }
        let _waiting = Period::of_waiting();
        let traded =
            if self.launch.rank == 0 { self.collect(answer, attachment) } else { self.submit(answer, attachment) };
        let (answers, attachments) = traded.map_err(|error| self.cut_off(error))?;
        let failures = answers.iter().enumerate().filter_map(|(rank, answer)| Some((rank, answer.as_ref().err()?)));
        let Some((rank, worst)) = failures.min_by_key(|(_, failure)| (!failure.is_final, failure.kind)) else {
            *self.standing() = Standing::InStep;
            return Ok((answers.into_iter().flatten().collect(), attachments));
        };
        let kind = KINDS.get(worst.kind).filter(|_| !worst.is_final || worst.kind < FIRST_CURABLE);
        let mut error = Error::new(kind.copied().unwrap_or(ErrorKind::Failed), &worst.message);
        if answers.iter().any(|answer| answer.as_ref().err() != Some(worst)) {
            error = error.within(format!("rank {rank}"));
        }
        *self.standing() = if worst.is_final { Standing::Ended(error.clone()) } else { Standing::Failing };
        Err(error)
    }

    /// Rank 0's half.
    fn collect(&self, answer: Answer, attachment: Vec<u8>) -> Result<(Vec<Answer>, Vec<Vec<u8>>)> {
        let (mut answers, mut attachments, deadline) = (vec![answer], vec![attachment], Instant::now() + self.timeout);
        for rank in 1..self.launch.size {
            // An answer is one line, and the attachment follows it.
            let mut message = self.heard(rank, self.link.receive(rank, deadline))?;
            attachments
                .push(message.split_off(message.iter().position(|byte| *byte == b'\n').map_or(0, |end| end + 1)));
            answers.push(serde_json::from_slice(&message).map_err(out_of_step)?);
        }
        let (reply, deadline) = (serde_json::to_vec(&answers).map_err(Error::failed)?, Instant::now() + self.timeout);
        (1..self.launch.size).try_for_each(|rank| self.heard(rank, self.link.send(rank, reply.clone(), deadline)))?;
        Ok((answers, attachments))
    }

    /// Another rank's half.
    fn submit(&self, answer: Answer, attachment: Vec<u8>) -> Result<(Vec<Answer>, Vec<Vec<u8>>)> {
        let (line, deadline) =
            (serde_json::to_vec(&answer).map_err(Error::failed)?, Instant::now() + self.timeout + GRACE);
        self.heard(0, self.link.send(0, [&line[..], b"\n", &attachment].concat(), deadline))?;
        let reply = self.heard(0, self.link.receive(0, deadline))?;
        Ok((serde_json::from_slice(&reply).map_err(out_of_step)?, Vec::new()))
    }

    fn heard<T>(&self, rank: usize, outcome: Result<Option<T>>) -> Result<T> {
        outcome
            .map_err(|error| error.within(format!("rank {rank} has gone")))?
            .ok_or_else(|| self.silence(&format!("rank {rank}")))
    }
}

fn out_of_step(cause: serde_json::Error) -> Error {
    Error::failed(format!("the ranks are out of step ({cause}). Each must run the same command of the same release"))
}

impl Drop for Group {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.forget_failure();
            self.fail(Error::failed("it has left the job"), true);
            if !self.is_cut_off() {
                self.link.close(Instant::now() + self.timeout);
            }
        }
    }
}
