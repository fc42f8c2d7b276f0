//! Ctrl-C and SIGTERM for commands that can stop gracefully.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use sconce::{Error, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// One Ctrl-C arrives twice: from the terminal, and from the supervisor.
const ECHO: Duration = Duration::from_millis(300);

/// Calls `handle` on another thread for each signal that asks the program to stop.
pub fn on_signal(mut handle: impl FnMut(i32) + Send + 'static) -> Result<()> {
    // Under `nohup` a hang-up is ignored, and a handler would undo that.
    // SAFETY: with no new action this only reads the current one, into plain memory.
    let ignores_hang_up = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    };
    let wanted = [SIGINT, SIGTERM].into_iter().chain((!ignores_hang_up).then_some(SIGHUP));
    let mut signals = Signals::new(wanted).map_err(|cause| Error::failed(format!("cannot handle signals: {cause}")))?;
    std::thread::spawn(move || signals.forever().for_each(&mut handle));
    Ok(())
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
            signal_hook::low_level::exit(1);
        }
    })?;
    Ok(flag)
}
