//! The fallbacks taken, each announced once.

use std::sync::Mutex;

use crate::options::RuntimeOptions;
use crate::report::{Fallback, sentences};
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(crate) struct Log(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    fallbacks: Vec<Fallback>,
    /// How many of the first have been announced.
    announced: usize,
}

impl Log {
    /// Notes a fallback once, or refuses it in strict mode.
    pub(crate) fn record(&self, options: &RuntimeOptions, fallback: Fallback) -> Result<()> {
        if options.strict {
            let message = format!("strict mode forbids a fallback for {}", fallback.sentence(0));
            return Err(Error::new(ErrorKind::NoSafeRoute, message));
        }
        let mut entries = lock(&self.0);
        let is_same_step =
            |known: &Fallback| known.site == fallback.site && known.from == fallback.from && known.to == fallback.to;
        if !entries.fallbacks.iter().any(is_same_step) {
            entries.fallbacks.push(fallback);
        }
        Ok(())
    }

    /// Takes over an earlier process's fallbacks, which it has announced.
    pub(crate) fn inherit<'a>(&self, earlier: impl Iterator<Item = &'a Fallback>) {
        let mut entries = lock(&self.0);
        let inherited: Vec<Fallback> =
            earlier.filter(|fallback| !entries.fallbacks.contains(fallback)).cloned().collect();
        entries.announced += inherited.len();
        entries.fallbacks.splice(..0, inherited);
    }

    pub(crate) fn fallbacks(&self) -> Vec<Fallback> {
        lock(&self.0).fallbacks.clone()
    }

    pub(crate) fn len(&self) -> usize {
        lock(&self.0).fallbacks.len()
    }

    pub(crate) fn announce(&self, options: &RuntimeOptions) {
        let mut entries = lock(&self.0);
        let news = sentences(&entries.fallbacks[entries.announced..]);
        entries.announced = entries.fallbacks.len();
        // The handler may ask for a report.
        drop(entries);
        for sentence in news {
            options.notify(sentence);
        }
    }
}
