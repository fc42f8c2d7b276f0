//! The four checks, and the options that each is run with.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::{Error, Result};

/// One of compute-sanitizer's checks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Tool {
    /// Accesses that are out of bounds or misaligned, and failed CUDA calls.
    #[default]
    Memcheck,
    /// Races on shared memory.
    Racecheck,
    /// Reads of global memory that nothing wrote.
    Initcheck,
    /// Barriers that are misused.
    Synccheck,
}

const COMMON_OPTIONS: [&str; 9] = [
    "--error-exitcode",
    "86",
    "--target-processes",
    "all",
    "--show-backtrace",
    "device",
    // A program may build or download for minutes before it first calls CUDA.
    "--launch-timeout",
    "0",
    // Otherwise a buffer freed just after the launch is gone by the time of the report, which then names another.
    "--force-blocking-launches",
];

/// The pool packs allocations of a multiple of 512 bytes end to end, so without a gap an overrun is a valid access.
const PADDING: [&str; 2] = ["--padding", "512"];

impl Tool {
    /// Every check.
    pub const ALL: &[Self] = &[Self::Memcheck, Self::Racecheck, Self::Initcheck, Self::Synccheck];

    fn name(self) -> &'static str {
        match self {
            Self::Memcheck => "memcheck",
            Self::Racecheck => "racecheck",
            Self::Initcheck => "initcheck",
            Self::Synccheck => "synccheck",
        }
    }

    pub(super) fn options(self) -> Vec<&'static str> {
        let padding: &[&str] = if self == Self::Memcheck { &PADDING } else { &[] };
        [&["--tool", self.name()][..], &COMMON_OPTIONS, padding].concat()
    }
}

impl fmt::Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Tool {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|tool| tool.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|tool| tool.name()).collect();
            Error::input(format!("there is no tool `{name}`. Choose from {}", names.join(", ")))
        })
    }
}
