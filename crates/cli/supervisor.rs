//! Runs a job in a second process, so that a library's crash becomes an error that says how to go on.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process;

use sconce::train::checkpoint;
use sconce::{Error, ErrorKind, Result};

use crate::commands::Command;
use crate::interrupt;

/// Holds the supervisor's process id.
const VARIABLE: &str = "SCONCE_SUPERVISOR";
/// What a Rust program exits with after a panic.
const PANIC: i32 = 101;
/// What makes the pages of a mapped file unreadable.
const CUT_SHORT: &str = "Weight files are mapped into memory, and one was probably cut short or replaced while in use, \
                         or its disk went away. Run again once nothing is writing to it";

/// Returns whether this process is a supervised job, and if so makes it die with its supervisor.
pub fn attach() -> bool {
    let Some(supervisor) = std::env::var(VARIABLE).ok().and_then(|id| id.parse::<u32>().ok()) else { return false };
    #[cfg(target_os = "linux")]
    // SAFETY: this only sets a property of the process.
    unsafe {
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
    }
    if std::os::unix::process::parent_id() != supervisor {
        // The supervisor was killed before the line above took effect.
        process::exit(1);
    }
    true
}

/// Runs this command line again as a job, passes signals on to it, and returns its exit code.
pub fn supervise(command: &Command) -> Result<u8> {
    let failed = |cause: std::io::Error| Error::failed(format!("cannot start the job's process: {cause}"));
    let (run, mut arguments) = (command.run_folder(), std::env::args_os());
    let mut job = process::Command::new(std::env::current_exe().map_err(failed)?);
    job.arg0(arguments.next().unwrap_or_default()).args(arguments).env(VARIABLE, process::id().to_string());
    job.envs(run.iter().map(|folder| (crate::commands::RUN_FOLDER, folder)));
    let status = interrupt::spawn_and_relay(&mut job)?.wait().map_err(failed)?;
    let error = match (status.code(), status.signal()) {
        (Some(PANIC), _) => {
            Error::failed("the job stopped on an internal error. Please report it, with the output of `sconce doctor`")
        }
        (Some(code), _) => return Ok(code as u8),
        (_, Some(libc::SIGINT | libc::SIGTERM | libc::SIGHUP)) => Error::failed("interrupted"),
        (_, Some(libc::SIGKILL)) => Error::failed("the job was killed, perhaps for want of memory"),
        (_, Some(libc::SIGBUS)) => Error::failed("the job lost a file that it was reading (SIGBUS)").advise(CUT_SHORT),
        (_, Some(libc::SIGXCPU)) => Error::failed("the job used up its limit of CPU time (SIGXCPU)")
            .advise("Raise it with `ulimit -t`, or in the scheduler"),
        _ => Error::failed(format!("the job crashed ({status}). `sconce doctor` shows what works on this machine")),
    };
    Err(with_last_checkpoint(error, run.as_deref()))
}

fn with_last_checkpoint(error: Error, run: Option<&std::path::Path>) -> Error {
    match run.map(|run| (run, checkpoint::newest(run))) {
        None => error,
        Some((_, None)) => error.advise("No checkpoint had been written"),
        Some((run, Some(path))) => error.advise(format!(
            "The last good checkpoint is {}: go on with `sconce train --out {} --resume`",
            path.display(),
            quote(&run.to_string_lossy())
        )),
    }
}

/// Adds to a job's own error where its run stands, what the system's words mean, and how to locate a device fault.
pub fn advise(mut error: Error, command: &Command) -> Error {
    let run = command.run_folder();
    for (code, meaning) in [
        (libc::EFBIG, "It is past the file-size limit: raise that with `ulimit -f`, or use another file system"),
        // What a write from a mapped file gets, where a read of it gets SIGBUS.
        (libc::EFAULT, CUT_SHORT),
    ] {
        if error.to_string().contains(&std::io::Error::from_raw_os_error(code).to_string()) {
            error = error.advise(meaning);
        }
    }
    if error.kind() == ErrorKind::DeviceFault {
        let mut words: Vec<String> =
            std::env::args_os().map(|word| quote(&word.to_string_lossy())).filter(|word| word != "--sync").collect();
        if run.is_some() && !words.iter().any(|word| word == "--resume") {
            words.push("--resume".into());
        }
        let (program, line) = (words.first().cloned().unwrap_or_default(), words.join(" "));
        error = error
            .advise(format!("`{line} --sync` names the module, and `{program} sanitize -- {line}` the source line"));
    }
    if error.kind() == ErrorKind::Input {
        error
    } else {
        with_last_checkpoint(error, run.as_deref().filter(|run| checkpoint::newest(run).is_some()))
    }
}

/// A word as a shell must be given it.
pub fn quote(word: &str) -> String {
    // Only a zero byte cannot be quoted, and no argument or path has one.
    shlex::try_quote(word).unwrap_or_default().into_owned()
}
