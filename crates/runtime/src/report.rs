//! What the runtime decided, and why.

use serde::{Deserialize, Serialize};

use crate::Precision;
use crate::placement::DeviceId;

/// A runtime's policy so far. It serialises to the `runtime` object of the command line's JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The device in use.
    pub device: DeviceId,
    /// The type that modules compute in unless they are pinned.
    pub dtype: Precision,
    /// Every step down the ladder.
    pub fallbacks: Vec<Fallback>,
    /// The modules kept in f32 or TF32, by request or by a fallback. Built-in defaults are left out.
    pub pinned: Vec<String>,
    /// How often a [`Supervisor`](crate::Supervisor) has started the job again.
    #[serde(default)]
    pub restarts: u32,
    /// The time spent waiting for probes.
    pub probe_seconds: f64,
}

impl Report {
    /// The fallbacks as sentences, one for each group that differs only in its module.
    pub fn fallback_sentences(&self) -> Vec<String> {
        sentences(&self.fallbacks)
    }
}

/// One step down the ladder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fallback {
    /// The module's path, or `*` for all of them.
    pub site: String,
    /// The type, route or device that was given up.
    pub from: String,
    /// What is used instead.
    pub to: String,
    /// The cause, and the cure if there is one.
    pub reason: String,
}

impl Fallback {
    pub(crate) fn new(site: &str, from: impl ToString, to: impl ToString, reason: impl ToString) -> Self {
        Self { site: site.into(), from: from.to_string(), to: to.to_string(), reason: reason.to_string() }
    }

    /// A sentence about this fallback and `others` like it at other modules.
    pub(crate) fn sentence(&self, others: usize) -> String {
        let place = match (self.site.as_str(), others) {
            ("*", _) => "every module".into(),
            (site, 0) => site.to_string(),
            (site, others) => format!("{site} and {others} more"),
        };
        format!("{place}: {} -> {}, because {}", self.from, self.to, self.reason)
    }
}

/// One sentence for each group of `fallbacks` that differ only in their module.
pub(crate) fn sentences(fallbacks: &[Fallback]) -> Vec<String> {
    let mut groups: Vec<(&Fallback, usize)> = Vec::new();
    for fallback in fallbacks {
        let alike = |first: &Fallback| {
            (&first.from, &first.to, &first.reason) == (&fallback.from, &fallback.to, &fallback.reason)
        };
        match groups.iter_mut().find(|(first, _)| alike(first)) {
            Some((_, others)) => *others += 1,
            None => groups.push((fallback, 0)),
        }
    }
    groups.into_iter().map(|(first, others)| first.sentence(others)).collect()
}
