//! Proves that the sanitizer on this machine still tells a bad kernel from a good one.

use std::ffi::OsString;
use std::fmt;
use std::path::Path;

use serde::Serialize;

use super::{Report, Sanitizer, Tool, Verdict, evidence, planted};
use crate::Result;

/// The outcome of [`Sanitizer::self_test`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SelfTestReport {
    /// Whether every step passed.
    pub passed: bool,
    /// The bad kernel, the good one, and the bad one again.
    pub steps: Vec<SelfTestStep>,
}

/// One run of the planted kernel.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SelfTestStep {
    /// Whether the kernel wrote out of bounds.
    pub bad: bool,
    /// Whether the run showed what it had to.
    pub passed: bool,
    /// What it showed.
    pub detail: String,
    /// The run itself.
    pub report: Report,
}

impl Sanitizer {
    /// Runs the planted kernel under memcheck: bad, good, then bad again.
    ///
    /// `planted(bad)` is the command line of a process that prints what [`planted_write`](super::planted_write)
    /// returns. The bad runs must be caught at the kernel's line. The good one must be clean and must really have
    /// written its value. The processes' streams go only to the evidence, since their errors are expected.
    #[doc(hidden)]
    pub fn self_test(&self, planted: impl Fn(bool) -> Vec<OsString>, evidence_dir: &Path) -> Result<SelfTestReport> {
        let step = |bad| {
            let report = Self::at(&self.path).run(Tool::Memcheck, &planted(bad), evidence_dir)?;
            let (passed, mut detail) = if bad { judge_bad(&report) } else { judge_good(&report)? };
            let stderr = evidence::read_text(&report.evidence.join(evidence::STDERR))?;
            if let Some(last_words) = stderr.trim().lines().last().filter(|_| !passed) {
                detail = format!("{detail}; its stderr ends `{last_words}`");
            }
            Ok(SelfTestStep { bad, passed, detail, report })
        };
        let steps = [true, false, true].into_iter().map(step).collect::<Result<Vec<_>>>()?;
        Ok(SelfTestReport { passed: steps.iter().all(|step| step.passed), steps })
    }
}

fn judge_bad(report: &Report) -> (bool, String) {
    let caught = report.findings.iter().find(|finding| planted::is_the_planted_fault(finding));
    match (caught.and_then(|finding| finding.source.as_ref()), &report.verdict) {
        (Some(source), _) => (true, format!("caught at {source}")),
        (None, Verdict::Findings) => (false, "faults were found, but not the planted write at its line".to_owned()),
        (None, verdict) => (false, format!("the planted write was missed ({verdict})")),
    }
}

fn judge_good(report: &Report) -> Result<(bool, String)> {
    let wrote = planted::wrote_its_value(&evidence::read_text(&report.evidence.join(evidence::STDOUT))?);
    Ok(match &report.verdict {
        Verdict::Clean if wrote => (true, "clean, and its value was read back".to_owned()),
        Verdict::Clean => (false, "clean, but it did not write its value".to_owned()),
        verdict => (false, format!("it should be clean ({verdict})")),
    })
}

impl fmt::Display for SelfTestReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for step in &self.steps {
            let (status, kernel) = (if step.passed { "pass" } else { "FAIL" }, if step.bad { "bad" } else { "good" });
            writeln!(
                f,
                "{status}  {kernel} kernel: {}\n      evidence: {}",
                step.detail,
                step.report.evidence.display()
            )?;
        }
        f.write_str(if self.passed {
            "self-test passed"
        } else {
            "self-test FAILED: do not trust a clean verdict here"
        })
    }
}
