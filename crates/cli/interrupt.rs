//! Ctrl-C, SIGTERM and hang-ups: a job stops gracefully if it can, and otherwise removes its unfinished files.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use sconce::{Error, Result};
use sconce_formats::staged::discard_staged;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// One Ctrl-C arrives twice: from the terminal, and from the supervisor.
const ECHO: Duration = Duration::from_millis(300);
const STOPPING: [i32; 3] = [SIGINT, SIGTERM, SIGHUP];

/// Whether the command deals with the signals itself.
static HANDLED: AtomicBool = AtomicBool::new(false);

fn is_ignored(signal: i32) -> bool {
    // SAFETY: with no new action this only reads the current one, into plain memory.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

fn listen(signals: impl Iterator<Item = i32>, handle: impl FnMut(i32) + Send + 'static) -> Result<()> {
    let mut signals =
        Signals::new(signals).map_err(|cause| Error::failed(format!("cannot handle signals: {cause}")))?;
    std::thread::spawn(move || signals.forever().for_each(handle));
    Ok(())
}

/// Makes signals leave no unfinished file behind, in a command that does not call [`on_signal`] or has not yet.
pub fn leave_no_litter() -> Result<()> {
    // SAFETY: this only ignores a signal. A write past `ulimit -f` then fails, as on a full disk, and kills nothing.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    listen(STOPPING.into_iter().filter(|signal| !is_ignored(*signal)), |signal| {
        if !HANDLED.load(Ordering::SeqCst) {
            discard_staged();
            signal_hook::low_level::emulate_default_handler(signal).ok();
        }
    })
}

/// Ends the program at once, from any thread, without its unfinished files.
pub fn exit(code: i32) -> ! {
    discard_staged();
    signal_hook::low_level::exit(code)
}

/// Calls `handle` on another thread for each signal that asks the program to stop.
pub fn on_signal(handle: impl FnMut(i32) + Send + 'static) -> Result<()> {
    // Under `nohup` a hang-up is ignored, and a handler would undo that.
    listen(STOPPING.into_iter().filter(|signal| *signal != SIGHUP || !is_ignored(SIGHUP)), handle)?;
    HANDLED.store(true, Ordering::SeqCst);
    Ok(())
}

/// Starts `job`, and passes on to it every signal from then on that asks the program to stop.
pub fn spawn_and_relay(job: &mut Command) -> Result<Child> {
    let ignored: Vec<i32> = STOPPING.into_iter().filter(|signal| is_ignored(*signal)).collect();
    // Listening comes first. Otherwise an early signal would kill this process, and the job with no time to tidy up.
    let (started, start) = mpsc::channel();
    let mut id = None;
    on_signal(move |signal| {
        id = id.or_else(|| start.recv().ok());
        if let Some(id) = id {
            // SAFETY: this only sends a signal, to our own child.
            unsafe { libc::kill(id, signal) };
        }
    })?;
    // SAFETY: `signal` may be called between fork and exec. The job ignores what it would have without our handlers.
    unsafe {
        job.pre_exec(move || {
            for signal in &ignored {
                libc::signal(*signal, libc::SIG_IGN);
            }
            Ok(())
        })
    };
    let child = job.spawn().map_err(|cause| Error::failed(format!("cannot start the job's process: {cause}")))?;
    started.send(child.id().cast_signed()).ok();
    Ok(child)
}

/// A flag that a signal sets, after calling `announce`. A second Ctrl-C while it is still set ends the program at once.
pub fn catch(announce: impl Fn() + Send + 'static) -> Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    let (stop, mut last) = (flag.clone(), None::<Instant>);
    on_signal(move |signal| {
        if last.replace(Instant::now()).is_some_and(|last| last.elapsed() < ECHO) {
            return;
        }
        if !stop.swap(true, Ordering::Relaxed) {
            announce();
        } else if signal == SIGINT {
            exit(1);
        }
    })?;
    Ok(flag)
}
