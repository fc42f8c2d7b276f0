//! A job's side of [supervision](crate::Supervisor). It belongs to the process, since that is what hangs and is killed.
//!
//! Without a supervisor, none of it has any effect.

pub(crate) mod link;
mod liveness;
mod recovery;

pub use link::{Message, attach, journal, note_failure, restarts, send};
pub use liveness::Period;
pub(crate) use liveness::note_progress;
pub(crate) use recovery::{Recovery, Suspect};

/// On Linux this names the running program even after its file was replaced, as a rebuild during a long run does.
pub(crate) fn own_program() -> std::io::Result<std::path::PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}
