//! One process of a job, from its start to its end.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{self, Child, ExitStatus};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::relay::Relay;
use crate::supervised::link::{self, Briefing, PULSE};
use crate::supervised::{Message, Suspect};
use crate::{Error, Result};

/// After SIGTERM a job has this long to save and stop, and this long if it makes no progress.
pub(super) const GRACE: Duration = Duration::from_secs(120);
const GRACE_WHEN_STUCK: Duration = Duration::from_secs(10);
/// A process that is stuck in a driver can outlive SIGKILL.
const DYING: Duration = Duration::from_secs(10);

/// How a process ended.
pub(super) enum Ending {
    Exited(ExitStatus),
    LostDevice(String),
    /// It made no progress, and was killed.
    Hung,
    /// It did not stop when it was asked to, and was killed.
    Overdue,
}

/// What a process left behind.
pub(super) struct Attempt {
    pub(super) id: u32,
    pub(super) ending: Ending,
    pub(super) has_computed: bool,
    pub(super) has_progressed: bool,
    pub(super) has_finished: bool,
    pub(super) is_shared: bool,
    /// The product that it was in, if it was naming them.
    pub(super) suspect: Option<Suspect>,
    pub(super) journal: Vec<Value>,
    pub(super) lifetime: Duration,
}

fn failed(cause: std::io::Error) -> Error {
    Error::failed(format!("cannot run the job's process: {cause}"))
}

impl Attempt {
    pub(super) fn run(
        mut job: process::Command,
        briefing: &Briefing,
        relay: &Relay,
        hang_timeout: Duration,
    ) -> Result<Self> {
        let (mut socket, jobs_end) = UnixStream::pair().map_err(failed)?;
        let number = jobs_end.as_raw_fd();
        job.env(link::VARIABLE, format!("{} {number}", process::id()));
        let supervisor = process::id();
        // SAFETY: these calls may be made between fork and exec. They tie the job's life to ours, and keep its end open.
        unsafe {
            job.pre_exec(move || {
                #[cfg(target_os = "linux")]
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                if libc::fcntl(number, libc::F_SETFD, 0) == -1 || parent_id() != supervisor {
                    return Err(std::io::Error::last_os_error());
                }
                Ok(())
            })
        };
        let start = Instant::now();
        let mut child = relay.spawn(&mut job).map_err(failed)?;
        drop(jobs_end);
        // A job that has died already shows as the end of its messages.
        socket.write_all(format!("{}\n", serde_json::json!(briefing)).as_bytes()).ok();

        let mut attempt = Self {
            id: child.id(),
            ending: Ending::Hung,
            has_computed: false,
            has_progressed: false,
            has_finished: false,
            is_shared: false,
            suspect: None,
            journal: Vec::new(),
            lifetime: Duration::ZERO,
        };
        let verdict = attempt.listen(socket, relay, hang_timeout).map_err(failed)?;
        relay.release();
        attempt.lifetime = start.elapsed();
        if matches!(verdict, Some(Ending::Hung | Ending::Overdue)) {
            child.kill().ok();
        }
        // Giving back a large device's memory takes a while.
        let patience = if relay.terminated_at().is_some() || verdict.is_some() { DYING } else { GRACE };
        attempt.ending = match (verdict, wait_for_exit(&mut child, patience).map_err(failed)?) {
            (_, None) => {
                let problem = format!("the job's process {} is stuck in the system or a driver", child.id());
                return Err(Error::failed(problem).advise("The GPU may need a reset"));
            }
            (Some(Ending::LostDevice(_)), Some(status)) if status.success() => Ending::Exited(status),
            (Some(verdict), _) => verdict,
            (None, Some(status)) => Ending::Exited(status),
        };
        Ok(attempt)
    }

    /// Returns once the process has gone or must go. `None` leaves it to its exit status.
    fn listen(&mut self, socket: UnixStream, relay: &Relay, hang_timeout: Duration) -> std::io::Result<Option<Ending>> {
        socket.set_read_timeout(Some(PULSE))?;
        let mut reader = BufReader::new(socket);
        let mut line = Vec::new();
        let mut lost_device = None;
        // Counted in looks and not by the clock, which runs on while both processes are suspended.
        let mut silence = Duration::ZERO;
        loop {
            match reader.read_until(b'\n', &mut line) {
                Ok(0) => return Ok(lost_device),
                Ok(_) => {
                    silence = Duration::ZERO;
                    match serde_json::from_slice(&std::mem::take(&mut line)) {
                        // A process that dies can leave half a line.
                        Ok(Message::Alive) | Err(_) => {}
                        Ok(Message::Computing) => self.has_computed = true,
                        Ok(Message::Launching(suspect)) => self.suspect = suspect,
                        Ok(Message::Journal(entry)) => self.journal.push(entry),
                        Ok(Message::Output(entry)) => {
                            self.journal.push(entry);
                            self.has_progressed = true;
                        }
                        Ok(Message::Finished) => self.has_finished = true,
                        Ok(Message::Shared) => self.is_shared = true,
                        Ok(Message::Progress) => self.has_progressed = true,
                        Ok(Message::LostDevice(error)) => {
                            lost_device = Some(Ending::LostDevice(error.unwrap_or("the job lost its device".into())));
                        }
                    }
                }
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => silence += PULSE,
                Err(cause) if cause.kind() == ErrorKind::ConnectionReset => return Ok(lost_device),
                Err(cause) => return Err(cause),
            }
            if relay.terminated_at().is_some_and(|asked| asked.elapsed() > GRACE || silence > GRACE_WHEN_STUCK) {
                return Ok(Some(Ending::Overdue));
            }
            // Until then it only reads its input, however long that takes.
            if self.has_computed && silence > hang_timeout + 2 * PULSE {
                return Ok(Some(Ending::Hung));
            }
        }
    }
}

/// Waits for a process that is on its way out, and kills it if that takes too long. `None` if even that fails.
fn wait_for_exit(child: &mut Child, patience: Duration) -> std::io::Result<Option<ExitStatus>> {
    let start = Instant::now();
    while start.elapsed() < patience + DYING {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        if start.elapsed() > patience {
            child.kill().ok();
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(None)
}
