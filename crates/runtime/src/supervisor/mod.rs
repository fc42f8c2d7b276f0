//! Runs a program's work in a second process, and starts that again if it crashes, hangs or loses its device.

mod attempt;
mod relay;

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, ExitStatus};
use std::time::Duration;

use self::attempt::{Attempt, Ending, GRACE};
use self::relay::Relay;
pub use self::relay::is_ignored;
use crate::probe::serve_probes;
use crate::supervised::link::Briefing;
use crate::supervised::{attach, own_program};
use crate::{Error, Result};

const CRASHES: [i32; 4] = [libc::SIGSEGV, libc::SIGILL, libc::SIGFPE, libc::SIGABRT];
/// Naming each product slows a job down. After one fault, which may never return, that lasts no longer than this.
const FIRST_SEARCH: Duration = Duration::from_secs(600);
const SHORTEST_SEARCH: Duration = Duration::from_secs(60);
/// What makes the pages of a mapped file unreadable.
#[doc(hidden)]
pub const CUT_SHORT: &str = "Weight files are mapped into memory, and one was probably cut short or replaced while in \
                             use, or its disk went away. Run again once nothing is writing to it";

/// Outlives the faults that end a process: a crash, a hang and a lost device.
///
/// It runs the program again, with the same arguments, and after such a fault once more. If the fault returns, the module
/// in which it happens steps down the ladder. So the program must be safe to start again, as a fit that resumes is.
///
/// ```no_run
/// fn main() -> sconce_runtime::Result<()> {
///     sconce_runtime::Supervisor::new().start()?;
///     let runtime = sconce_runtime::Runtime::options().probe_in_child(true).open()?;
///     println!("started again {} times", runtime.report().restarts);
///     Ok(())
/// }
/// ```
#[must_use]
pub struct Supervisor<'a> {
    restarts: u32,
    hang_timeout: Duration,
    on_notice: Box<dyn Fn(&str) + 'a>,
    variables: Vec<(OsString, OsString)>,
    outlives_ctrl_c: bool,
    searches_briefly: bool,
    obstacle: Option<String>,
    tidy_up: fn(u32),
}

impl std::fmt::Debug for Supervisor<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { restarts, hang_timeout, .. } = self;
        f.debug_struct("Supervisor")
            .field("restarts", restarts)
            .field("hang_timeout", hang_timeout)
            .finish_non_exhaustive()
    }
}

impl Default for Supervisor<'_> {
    fn default() -> Self {
        Self::new()
    }
}

/// A failure that starting again may cure.
struct Fault {
    /// What the job did, as in "the job crashed".
    symptom: &'static str,
    error: Error,
}

impl<'a> Supervisor<'a> {
    /// Five restarts, a hang after ten minutes, and notices on stderr.
    pub fn new() -> Self {
        Self {
            restarts: 5,
            hang_timeout: Duration::from_secs(600),
            on_notice: Box::new(|notice| eprintln!("note: {notice}")),
            variables: Vec::new(),
            outlives_ctrl_c: false,
            searches_briefly: false,
            obstacle: None,
            tidy_up: |_| (),
        }
    }

    /// How often the job is started again without having written a checkpoint.
    pub fn restarts(self, restarts: u32) -> Self {
        Self { restarts, ..self }
    }

    /// How long a guarded pass or a fit's step may go without a product before it counts as hung.
    pub fn hang_timeout(self, hang_timeout: Duration) -> Self {
        Self { hang_timeout, ..self }
    }

    /// Receives a sentence for each restart.
    pub fn on_notice(self, handler: impl Fn(&str) + 'a) -> Self {
        Self { on_notice: Box::new(handler), ..self }
    }

    /// Gives the job an environment variable.
    #[doc(hidden)]
    pub fn variable(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Says that the job goes on after Ctrl-C.
    #[doc(hidden)]
    pub fn outlives_ctrl_c(self, outlives_ctrl_c: bool) -> Self {
        Self { outlives_ctrl_c, ..self }
    }

    /// Says that the job does not repeat its earlier work, so how long it had lived tells nothing of when a fault returns.
    #[doc(hidden)]
    pub fn searches_briefly(self, searches_briefly: bool) -> Self {
        Self { searches_briefly, ..self }
    }

    /// A sentence that says why the job cannot be started again, if that is so.
    #[doc(hidden)]
    pub fn obstacle(self, obstacle: Option<String>) -> Self {
        Self { obstacle, ..self }
    }

    /// What to call with the id of each process that a fault has ended.
    #[doc(hidden)]
    pub fn tidy_up(self, tidy_up: fn(u32)) -> Self {
        Self { tidy_up, ..self }
    }

    /// Call it first thing in `main`, where it also [serves probes](serve_probes). It returns `Ok` in the job's process.
    ///
    /// The first process passes signals on and exits with the job's code. It returns an error if the job was killed, or
    /// cannot be got any further.
    pub fn start(self) -> Result<()> {
        if serve_probes() {
            process::exit(0);
        }
        if attach()? {
            return Ok(());
        }
        process::exit(self.supervise()?)
    }

    /// Runs this command line as a job, and returns its exit code.
    #[doc(hidden)]
    pub fn supervise(self) -> Result<i32> {
        let relay = Relay::start(self.outlives_ctrl_c)?;
        let mut briefing = Briefing::default();
        let mut fruitless_restarts = 0;
        loop {
            let attempt = Attempt::run(self.job()?, &briefing, &relay, self.hang_timeout)?;
            let Fault { symptom, error } = match attempt.ending {
                Ending::Exited(status) => match (status.code(), status.signal()) {
                    (Some(code), _) => return Ok(code),
                    (_, Some(signal)) if CRASHES.contains(&signal) => {
                        Fault { symptom: "crashed", error: explain(status) }
                    }
                    _ => return Err(explain(status)),
                },
                Ending::LostDevice(error) => Fault { symptom: "lost its device", error: Error::failed(error) },
                Ending::Hung => {
                    let problem = format!("the job made no progress for {:?}, and was killed", self.hang_timeout);
                    Fault { symptom: "hung", error: Error::failed(problem) }
                }
                Ending::Overdue => {
                    let problem =
                        format!("the job was killed, since it was stuck or still ran {GRACE:?} after the signal");
                    Fault { symptom: "hung", error: Error::failed(problem) }
                }
            };
            (self.tidy_up)(attempt.id);
            if attempt.has_progressed {
                fruitless_restarts = 0;
            }
            if !attempt.has_computed || attempt.has_finished || relay.has_stopped() || self.restarts == 0 {
                return Err(error);
            } else if attempt.is_shared {
                return Err(error.advise("One rank cannot start again alone, so that is left to the launcher"));
            } else if let Some(obstacle) = self.obstacle {
                return Err(error.advise(obstacle));
            } else if fruitless_restarts >= self.restarts {
                return Err(error.advise(format!("It was started again {fruitless_restarts} times without getting on")));
            }

            fruitless_restarts += 1;
            briefing.restarts += 1;
            let place = attempt.suspect.as_ref().map(|suspect| format!(" in {}", suspect.site)).unwrap_or_default();
            (self.on_notice)(&format!("the job {symptom}{place}, so it starts again (restart {})", briefing.restarts));
            // A fault that returns does so after as much work as before, which now takes longer.
            briefing.locate_for = (4 * attempt.lifetime).max(SHORTEST_SEARCH);
            if self.searches_briefly {
                briefing.locate_for = SHORTEST_SEARCH;
            } else if briefing.restarts == 1 {
                briefing.locate_for = briefing.locate_for.min(FIRST_SEARCH);
            }
            if let Some(suspect) = attempt.suspect {
                briefing.recovery.step_down(suspect, symptom);
            }
            briefing.journal.extend(attempt.journal);
        }
    }

    fn job(&self) -> Result<process::Command> {
        let program = own_program().map_err(|cause| Error::failed(format!("cannot find this program: {cause}")))?;
        let mut arguments = std::env::args_os();
        let mut job = process::Command::new(program);
        job.arg0(arguments.next().unwrap_or_default()).args(arguments).envs(self.variables.iter().cloned());
        Ok(job)
    }
}

/// Why a signal ended a job.
fn explain(status: ExitStatus) -> Error {
    match status.signal() {
        Some(libc::SIGINT | libc::SIGTERM | libc::SIGHUP) => Error::failed("interrupted"),
        Some(libc::SIGKILL) => Error::failed("the job was killed, perhaps for want of memory"),
        Some(libc::SIGBUS) => Error::failed("the job lost a file that it was reading (SIGBUS)").advise(CUT_SHORT),
        Some(libc::SIGXCPU) => Error::failed("the job used up its limit of CPU time (SIGXCPU)")
            .advise("Raise it with `ulimit -t`, or in the scheduler"),
        _ => Error::failed(format!("the job crashed ({status}). `sconce doctor` shows what works on this machine")),
    }
}
