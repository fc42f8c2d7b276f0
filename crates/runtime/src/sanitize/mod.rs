//! Runs a program under NVIDIA's compute-sanitizer, and turns its log into a verdict and source lines.
//!
//! Silence is not proof: a tool that never attached reports no errors either. So [`Verdict::Clean`] needs both the
//! tool's own summary of zero errors and an exit code of zero, and `sconce sanitize --self-test` shows that a planted
//! fault is still caught on this machine.
//!
//! ```no_run
//! use sconce_runtime::sanitize::{Sanitizer, Tool};
//!
//! let report = Sanitizer::find()?.run(Tool::Memcheck, &["./my-program".into()], "evidence".as_ref())?;
//! println!("{report}");
//! # Ok::<(), sconce_runtime::Error>(())
//! ```

mod evidence;
mod find;
mod finding;
mod log;
mod planted;
mod report;
mod run;
mod self_test;
#[cfg(all(test, unix))]
mod tests;
mod tool;

pub use finding::{Allocation, Finding, FindingKind, Side, SourceLine};
#[doc(hidden)]
pub use planted::planted_write;
pub use report::{Report, Verdict};
pub use run::{Sanitizer, Stream};
#[doc(hidden)]
pub use self_test::{SelfTestReport, SelfTestStep};
pub use tool::Tool;
