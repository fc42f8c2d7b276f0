//! The probing child: a second copy of this program that answers jobs over its standard streams.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use super::job::{Answer, Job, Passed, Setup};
use crate::supervised::own_program;
use crate::{Error, Result};

/// Holds the child's [`Setup`].
const VARIABLE: &str = "SCONCE_PROBE_CHILD";
/// Tells answers from whatever a library prints.
const MARK: &str = "sconce-probe ";
const START_TIMEOUT: Duration = Duration::from_secs(120);

/// Answers probes if this process is a probing child, and returns whether it was. `main` should then return.
///
/// ```no_run
/// fn main() -> sconce_runtime::Result<()> {
///     if sconce_runtime::serve_probes() {
///         return Ok(());
///     }
///     let runtime = sconce_runtime::Runtime::options().probe_in_child(true).open()?;
///     println!("computing in {}", runtime.precision());
///     Ok(())
/// }
/// ```
pub fn serve_probes() -> bool {
    let Some(setup) = std::env::var(VARIABLE).ok().and_then(|text| serde_json::from_str::<Setup>(&text).ok()) else {
        return false;
    };
    let (sender, jobs) = mpsc::channel();
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(Result::ok).for_each(|line| drop(sender.send(line)));
        // SAFETY: the parent is gone and nothing here needs saving. This also ends a probe that hangs.
        unsafe { libc::_exit(0) }
    });
    let reply = |answer: Answer| writeln!(std::io::stdout(), "\n{MARK}{}", serde_json::json!(answer)).is_ok();
    match setup.open(false) {
        Err(error) => drop(reply(Answer::Failed(error.to_string()))),
        Ok(backend) => {
            reply(Answer::Passed(Passed { share: 0.0, tflops: None }));
            jobs.iter().map_while(|line| serde_json::from_str::<Job>(&line).ok()).all(|job| reply(job.run(&backend)));
        }
    }
    true
}

pub(super) struct Child {
    process: std::process::Child,
    answers: Receiver<Answer>,
    ready: bool,
}

impl Child {
    pub(super) fn spawn(setup: Setup) -> Result<Self> {
        let failed = |cause: std::io::Error| Error::failed(format!("cannot start the probing process: {cause}"));
        if std::env::var_os(VARIABLE).is_some() {
            return Err(Error::failed(
                "a program that probes in a child must call `serve_probes` first thing in `main`",
            ));
        }
        let mut process = Command::new(own_program().map_err(failed)?)
            .env(VARIABLE, serde_json::json!(setup).to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            // Ctrl-C must not look like a crash of the route under test.
            .process_group(0)
            .spawn()
            .map_err(failed)?;
        let (sender, answers) = mpsc::channel();
        let output = process.stdout.take();
        std::thread::spawn(move || {
            let lines = output.into_iter().flat_map(|output| BufReader::new(output).split(b'\n').map_while(Result::ok));
            lines
                .filter_map(|line| serde_json::from_slice(line.strip_prefix(MARK.as_bytes())?).ok())
                .all(|answer| sender.send(answer).is_ok())
        });
        Ok(Self { process, answers, ready: false })
    }

    pub(super) fn ask(&mut self, job: &Job, timeout: Duration) -> Result<Answer> {
        if !self.ready {
            match self.answer(START_TIMEOUT) {
                Answer::Passed(_) => self.ready = true,
                Answer::Failed(cause) | Answer::Fatal(cause) | Answer::OutOfMemory(cause) => {
                    return Err(Error::failed(format!("the probing process did not start: {cause}")));
                }
            }
        }
        if let Some(input) = &mut self.process.stdin {
            // A child that has died shows as the end of its answers.
            input.write_all(format!("{}\n", serde_json::json!(job)).as_bytes()).ok();
        }
        Ok(self.answer(timeout))
    }

    fn answer(&mut self, timeout: Duration) -> Answer {
        self.answers.recv_timeout(timeout).unwrap_or_else(|error| {
            Answer::Fatal(match (error, (error == RecvTimeoutError::Disconnected).then(|| self.process.wait())) {
                (_, Some(Ok(status))) if status.signal() == Some(libc::SIGSEGV) => {
                    "a crash (segmentation fault)".into()
                }
                (_, Some(Ok(status))) => format!("a crash ({status})"),
                _ => format!("a hang (no answer in {:.1} s)", timeout.as_secs_f64()),
            })
        })
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}
