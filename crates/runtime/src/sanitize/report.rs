//! The verdict on a run, from its exit code and its log together.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

use super::log::Log;
use super::{Finding, Tool};

/// What a run showed. In JSON it is a `verdict` name beside its fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "verdict", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Verdict {
    /// The tool watched to the end and found nothing, and the program succeeded.
    Clean,
    /// The tool found faults, whatever the program returned.
    Findings,
    /// The tool found nothing, but the program failed by itself, so part of it may not have run.
    ProgramFailed {
        /// The program's exit code, or the signal that ended it if it crashed.
        code: i32,
        /// Whether a signal ended it.
        crashed: bool,
    },
    /// The tool did not watch the program, so nothing is known about it.
    NotChecked {
        /// Why not.
        reason: String,
    },
}

impl Verdict {
    /// `code` is the tool's exit code, which is the program's own unless there were findings.
    pub(super) fn of(log: &Log, code: Option<i32>) -> Self {
        let not_checked = |reason: &str| Self::NotChecked { reason: reason.to_owned() };
        match (&log.complaint, log.errors, code) {
            _ if log.has_kernel_findings() => Self::Findings,
            // A tool that cannot use the device also makes the program's CUDA calls fail, and reports those.
            (Some(complaint), ..) => not_checked(complaint),
            _ if !log.findings.is_empty() => Self::Findings,
            (_, Some(1..), _) => Self::Findings,
            (_, _, None) => not_checked("a signal ended the sanitizer"),
            (_, None, _) => not_checked("the sanitizer wrote no summary, so it never attached or did not finish"),
            (_, _, Some(0)) if !log.crashed => Self::Clean,
            (_, _, Some(code)) => Self::ProgramFailed { code, crashed: log.crashed },
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Clean => f.write_str("clean"),
            Self::Findings => f.write_str("faults found"),
            Self::ProgramFailed { code, crashed: true } => {
                write!(f, "no device fault found, but the program crashed with signal {code}")
            }
            Self::ProgramFailed { code, .. } => write!(f, "no device fault found, but the program exited with {code}"),
            Self::NotChecked { reason } => write!(f, "NOT CHECKED: {reason}"),
        }
    }
}

/// The outcome of one run under one tool.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The tool that ran.
    pub tool: Tool,
    /// What the run showed.
    #[serde(flatten)]
    pub verdict: Verdict,
    /// The distinct faults, in order, without the failed calls that merely follow a stopped kernel.
    pub findings: Vec<Finding>,
    /// The tool's own count of errors, if it wrote one.
    pub errors: Option<u64>,
    /// The tool's exit code, unless a signal ended it.
    pub exit_code: Option<i32>,
    /// The folder that holds this run's evidence.
    #[serde(serialize_with = "as_text")]
    pub evidence: PathBuf,
}

/// serde refuses a path that is not Unicode, which would lose the whole report.
fn as_text<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.findings.iter().try_for_each(|finding| writeln!(f, "{finding}\n"))?;
        write!(f, "{}: {}\nevidence: {}", self.tool, self.verdict, self.evidence.display())
    }
}
