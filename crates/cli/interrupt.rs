//! Ctrl-C, SIGTERM and hang-ups: a job stops gracefully if it can, and otherwise removes its unfinished files.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use sconce::runtime::supervisor::is_ignored;
use sconce::{Error, Result};
use sconce_formats::staged::discard_staged;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// One Ctrl-C arrives twice: from the terminal, and from the supervisor.
const ECHO: Duration = Duration::from_millis(300);
const STOPPING: [i32; 3] = [SIGINT, SIGTERM, SIGHUP];

/// Whether the command deals with the signals itself.
static HANDLED: AtomicBool = AtomicBool::new(false);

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

/// Lets Ctrl-C end only the programs that this one has started.
pub fn outlive_ctrl_c() -> Result<()> {
    listen([SIGINT].into_iter(), |_| ())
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
