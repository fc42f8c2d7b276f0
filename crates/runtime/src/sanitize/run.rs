//! Runs one program under the tool.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{self, Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::{env, fmt, thread};

use super::log::Log;
use super::{Report, Tool, Verdict, evidence, find};
use crate::{Error, Result};

/// An installed compute-sanitizer.
#[derive(Clone)]
pub struct Sanitizer {
    pub(super) path: PathBuf,
    on_output: Arc<OutputHandler>,
}

type OutputHandler = dyn Fn(Stream, &[u8]) + Send + Sync;

/// One of the two streams that a program writes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// Its standard output.
    Stdout,
    /// Its standard error.
    Stderr,
}

impl fmt::Debug for Sanitizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sanitizer").field("path", &self.path).finish_non_exhaustive()
    }
}

impl Sanitizer {
    /// Takes `SCONCE_SANITIZER` if it is set, and otherwise searches the `PATH`, CUDA toolkits, conda and pip.
    pub fn find() -> Result<Self> {
        find::sanitizer(|name| env::var_os(name), Path::new("/")).map(Self::at)
    }

    /// The sanitizer at `path`.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), on_output: Arc::new(|_, _| ()) }
    }

    /// Receives what the program writes, as it arrives. Without this, that goes only to the evidence folder.
    #[must_use]
    pub fn on_output(self, handler: impl Fn(Stream, &[u8]) + Send + Sync + 'static) -> Self {
        Self { on_output: Arc::new(handler), ..self }
    }

    /// Runs `command` and its child processes under `tool`, with `SCONCE_SANITIZING=1` in their environment.
    ///
    /// The program's streams are kept in a new folder inside `evidence_dir`. A failing program is a
    /// [`Verdict`]; an error means that the tool could not be started or the evidence could not be kept.
    pub fn run(&self, tool: Tool, command: &[OsString], evidence_dir: &Path) -> Result<Report> {
        // The tool would take a leading dash for one of its own options.
        if command.first().is_none_or(|program| program.is_empty() || program.as_encoded_bytes().starts_with(b"-")) {
            return Err(Error::input("the command to sanitize must begin with a program, as in `./program --flag`"));
        }
        let folder = evidence::new_folder(evidence_dir, tool)?;
        let log_path = path::absolute(folder.join(evidence::LOG)).map_err(|error| Error::writing(&folder, error))?;
        let mut options: Vec<OsString> = tool.options().into_iter().map(OsString::from).collect();
        // The tool expands `%p` and the like in this name.
        options.extend([
            "--log-file".into(),
            log_path.to_str().map_or(log_path.clone().into(), |path| path.replace('%', "%%").into()),
        ]);
        evidence::describe_run(&folder, &self.path, &options, command)?;

        let exit_code = self.execute(&options, command, &folder)?.code();
        let log = Log::parse(&evidence::read_text(&log_path)?);
        let verdict = Verdict::of(&log, exit_code);
        let report = Report { tool, verdict, findings: log.findings, errors: log.errors, exit_code, evidence: folder };
        evidence::write_json(&report.evidence.join("report.json"), &report)?;
        evidence::write_text(&report.evidence.join("report.txt"), &report)?;
        Ok(report)
    }

    fn execute(&self, options: &[OsString], command: &[OsString], folder: &Path) -> Result<ExitStatus> {
        let create = |name| File::create(folder.join(name)).map_err(|error| Error::writing(&folder.join(name), error));
        let (stdout_file, stderr_file) = (create(evidence::STDOUT)?, create(evidence::STDERR)?);
        let cannot_run = |error| Error::input(format!("cannot run the sanitizer {}: {error}", self.path.display()));
        let mut child = Command::new(&self.path)
            .args(options)
            .args(command)
            .env("SCONCE_SANITIZING", "1")
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(cannot_run)?;
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let mut stderr_kept = Ok(());
        let stdout_kept = thread::scope(|scope| {
            scope.spawn(|| stderr_kept = keep(stderr, stderr_file, |block| (self.on_output)(Stream::Stderr, block)));
            keep(stdout, stdout_file, |block| (self.on_output)(Stream::Stdout, block))
        });
        let status = child.wait().map_err(cannot_run)?;
        stdout_kept.and(stderr_kept).map_err(|error| Error::writing(folder, error))?;
        Ok(status)
    }
}

/// Reads to the end whatever fails, so that the program never blocks on a full pipe.
fn keep(stream: Option<impl Read>, mut file: File, echo: impl Fn(&[u8])) -> io::Result<()> {
    let Some(stream) = stream else { return Ok(()) };
    let mut kept = Ok(());
    evidence::for_each_block(stream, |block| {
        echo(block);
        if kept.is_ok() {
            kept = file.write_all(block);
        }
    })?;
    kept
}
