//! Text that is piped to `generate`.
//!
//! Scripts, schedulers and `ssh` hand down a standard input that stays open and never has anything in it, and that
//! looks just like a slow program's pipe. So beside `--prompt` it is waited for only briefly, and text that comes after
//! all is an error.

use std::fs::File;
use std::io::{ErrorKind, IsTerminal, Read, Seek};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use sconce::{Error, Result};

use crate::console::Console;

const FIRST_WAIT: Duration = Duration::from_secs(1);
const LATER_WAIT: Duration = Duration::from_secs(10);
/// A context of a million tokens holds about a quarter of this.
const MAX_BYTES: usize = 16 << 20;
const CURE: &str = "Add --stdin to wait for all of it, or < /dev/null to leave it alone";

/// Standard input, without a buffer that would hide what is waiting.
pub struct Piped(File);

impl Piped {
    pub fn open() -> Result<Self> {
        Ok(Self(std::io::stdin().as_fd().try_clone_to_owned().map_err(unreadable)?.into()))
    }

    pub fn is_terminal(&self) -> bool {
        self.0.is_terminal()
    }

    /// Whether `path` is another name for it, as `/dev/stdin` is.
    pub fn is(&self, path: &Path) -> bool {
        match (self.0.metadata(), path.metadata()) {
            (Ok(own), Ok(other)) => own.dev() == other.dev() && own.ino() == other.ino(),
            _ => false,
        }
    }

    /// Whether it is a file that someone has begun to read, as a shell does in `while read ...; done < FILE`.
    pub fn is_partly_read(&mut self) -> bool {
        self.0.metadata().is_ok_and(|file| file.is_file()) && self.0.stream_position().is_ok_and(|offset| offset > 0)
    }

    /// All of its text, however long that takes.
    pub fn read(&mut self) -> Result<String> {
        self.read_with(None)
    }

    /// All of its text if some comes soon, and otherwise none.
    pub fn read_unless_idle(&mut self, console: &Console) -> Result<String> {
        if self.is_ready(FIRST_WAIT)? {
            return self.read_with(Some(LATER_WAIT));
        }
        console.notice(&format!("standard input is open and has sent nothing, so it is not in the prompt. {CURE}"));
        Ok(String::new())
    }

    /// Whether something has come that has not been read. It takes a byte to tell.
    pub fn has_more(&mut self) -> Result<bool> {
        Ok(self.is_ready(Duration::ZERO)? && self.0.read(&mut [0]).is_ok_and(|count| count > 0))
    }

    fn read_with(&mut self, patience: Option<Duration>) -> Result<String> {
        let mut bytes = Vec::new();
        let mut buffer = [0; 1 << 14];
        loop {
            while !self.is_ready(patience.unwrap_or(LATER_WAIT))? {
                if let Some(patience) = patience {
                    let problem =
                        format!("standard input sent some text, and then neither more nor its end for {patience:?}");
                    return Err(Error::input(problem).advise(CURE));
                }
            }
            match self.0.read(&mut buffer) {
                Ok(0) => return decode(&bytes),
                Ok(count) => bytes.extend(&buffer[..count]),
                // `nohup` leaves one that is open only for writing.
                Err(cause) if cause.raw_os_error() == Some(libc::EBADF) => return Ok(String::new()),
                Err(cause) => return Err(unreadable(cause)),
            }
            if bytes.len() > MAX_BYTES {
                let problem = format!("standard input has over {} MiB, too long for any context", MAX_BYTES >> 20);
                return Err(Error::input(problem).advise("Shorten it"));
            }
        }
    }

    /// Waits until a read would not block.
    fn is_ready(&self, wait: Duration) -> Result<bool> {
        let mut request = libc::pollfd { fd: self.0.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        loop {
            // SAFETY: the pointer is to one `pollfd`, which outlives the call.
            let ready = unsafe { libc::poll(&raw mut request, 1, wait.as_millis() as i32) };
            if ready >= 0 {
                return Ok(ready > 0);
            }
            let cause = std::io::Error::last_os_error();
            if cause.kind() != ErrorKind::Interrupted {
                return Err(unreadable(cause));
            }
        }
    }
}

pub fn came_late() -> Error {
    Error::input("text came on standard input too late to be in the prompt").advise(CURE)
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::input(format!("cannot read standard input: {cause}"))
}

fn decode(bytes: &[u8]) -> Result<String> {
    let Some(text) = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')) else {
        return Err(unreadable("it is not UTF-8 text").advise("Convert it, for example with iconv"));
    };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}
