//! What a job and its supervisor tell each other, as lines of JSON over a socket.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Recovery, Suspect, liveness};
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// Holds the supervisor's process id, and the job's end of the socket.
pub(crate) const VARIABLE: &str = "SCONCE_SUPERVISOR";
/// How often a job says that it is alive, and a supervisor looks.
pub(crate) const PULSE: Duration = Duration::from_millis(50);

/// What a job is told when it starts.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Briefing {
    pub(crate) restarts: u32,
    pub(crate) recovery: Recovery,
    /// For how long, from its first product on, it must name each before it starts it.
    pub(crate) locate_for: Duration,
    pub(crate) journal: Vec<Value>,
}

/// What a job says.
#[derive(Serialize, Deserialize)]
pub enum Message {
    /// It has got on, or need not have.
    Alive,
    /// It is past its input and its checks, and starts its first pass.
    Computing,
    /// It gives out its result, which a later process would repeat.
    Finished,
    /// It is one of several ranks.
    Shared,
    /// It starts this product, or has finished it.
    Launching(Option<Suspect>),
    /// It has work that a later process need not do again.
    Progress,
    /// Something that it has taken in or given out, which a later process gets from [`journal`].
    Journal(Value),
    /// An entry of the journal that is progress too.
    Output(Value),
    /// Its device is lost. With the error, it leaves reporting that to the supervisor.
    LostDevice(Option<String>),
}

struct Link {
    socket: Mutex<UnixStream>,
    briefing: Briefing,
}

static LINK: OnceLock<Link> = OnceLock::new();

/// Returns whether this process is a supervised job. If so, it reports to its supervisor from now on, and dies with it.
pub fn attach() -> Result<bool> {
    if LINK.get().is_some() {
        return Ok(true);
    }
    let parse = |text: String| {
        let (id, socket) = text.split_once(' ')?;
        Some((id.parse::<u32>().ok()?, socket.parse::<RawFd>().ok()?))
    };
    // A program that a job runs inherits the variable.
    let named = std::env::var(VARIABLE).ok().and_then(parse);
    let Some((_, socket)) = named.filter(|(supervisor, _)| *supervisor == parent_id()) else { return Ok(false) };
    // SAFETY: the supervisor left this socket open for us alone. A probing child must not inherit it.
    let socket = unsafe {
        libc::fcntl(socket, libc::F_SETFD, libc::FD_CLOEXEC);
        UnixStream::from_raw_fd(socket)
    };
    let unheard = |cause: &dyn std::fmt::Display| Error::failed(format!("cannot hear the job's supervisor: {cause}"));
    let mut line = String::new();
    BufReader::new(&socket).read_line(&mut line).map_err(|cause| unheard(&cause))?;
    let briefing = serde_json::from_str(&line).map_err(|cause| unheard(&cause))?;
    LINK.get_or_init(|| Link { socket: Mutex::new(socket), briefing });
    std::thread::spawn(liveness::keep_pulse);
    Ok(true)
}

/// Returns once the supervisor is sure to get it, whatever becomes of this process.
pub fn send(message: &Message) {
    if let Some(link) = LINK.get() {
        let line = format!("{}\n", serde_json::json!(message));
        // A job whose supervisor has gone is being killed.
        lock(&link.socket).write_all(line.as_bytes()).ok();
    }
}

/// Tells the supervisor if `error` has cost the job its device, which only a new process gets back.
pub fn note_failure(error: &Error) {
    if error.kind() == ErrorKind::DeviceFault {
        send(&Message::LostDevice(None));
    }
}

/// What the job's earlier processes recorded.
pub fn journal() -> &'static [Value] {
    LINK.get().map_or(&[], |link| &link.briefing.journal)
}

/// How many earlier processes the job has had.
pub fn restarts() -> u32 {
    LINK.get().map_or(0, |link| link.briefing.restarts)
}

pub(crate) fn recovery() -> Option<&'static Recovery> {
    LINK.get().map(|link| &link.briefing).filter(|briefing| briefing.restarts > 0).map(|briefing| &briefing.recovery)
}

/// Whether each product must be named to the supervisor, and waited for.
pub(crate) fn is_locating() -> bool {
    static START: OnceLock<Instant> = OnceLock::new();
    let locate_for = LINK.get().map_or(Duration::ZERO, |link| link.briefing.locate_for);
    !locate_for.is_zero() && START.get_or_init(Instant::now).elapsed() < locate_for
}
