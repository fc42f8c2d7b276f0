//! Lengths of time in a run.

use std::fmt;

use serde::de::{self, Deserializer, Visitor};
use serde::{Deserialize, Serialize, Serializer};

/// A number of steps, written as `500`, as a share of the run such as `0.05`, or as `"2 epochs"`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Span {
    /// So many steps.
    Steps(u64),
    /// This share of all steps, below 1.
    Share(f64),
    /// So many passes over the training samples.
    Epochs(f64),
}

/// What turns a [`Span`] into steps.
#[derive(Clone, Copy, Debug)]
pub struct Timeline {
    /// The length of the run.
    pub steps: u64,
    /// The samples in an epoch.
    pub samples: usize,
    /// The samples in a step.
    pub batch: usize,
}

impl Timeline {
    /// The length of `span`.
    pub fn steps_in(&self, span: Span) -> u64 {
        match span {
            Span::Steps(steps) => steps,
            Span::Share(share) => (share * self.steps as f64).round() as u64,
            Span::Epochs(epochs) => (epochs * self.samples as f64 / self.batch as f64).ceil() as u64,
        }
    }

    /// The steps between two events. 0 means never, so a small share of a short run must not round to it.
    pub(crate) fn interval(&self, span: Span) -> u64 {
        match span {
            Span::Share(share) if share > 0.0 => self.steps_in(span).max(1),
            _ => self.steps_in(span),
        }
    }
}

impl Span {
    pub(super) fn is_valid(self) -> bool {
        match self {
            Self::Steps(steps) => i64::try_from(steps).is_ok(),
            Self::Share(share) => (0.0..1.0).contains(&share),
            Self::Epochs(epochs) => (0.0..1e18).contains(&epochs),
        }
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Steps(steps) => serializer.serialize_u64(steps),
            Self::Share(share) => serializer.serialize_f64(share),
            Self::Epochs(epochs) => serializer.collect_str(&format_args!("{epochs} epochs")),
        }
    }
}

struct SpanVisitor;

impl Visitor<'_> for SpanVisitor {
    type Value = Span;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("whole steps, a share of the run below 1, or text such as \"2 epochs\"")
    }

    fn visit_u64<E: de::Error>(self, steps: u64) -> Result<Span, E> {
        Ok(Span::Steps(steps))
    }

    fn visit_i64<E: de::Error>(self, steps: i64) -> Result<Span, E> {
        steps.try_into().map(Span::Steps).map_err(|_| E::invalid_value(de::Unexpected::Signed(steps), &self))
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Span, E> {
        match number {
            0.0..1e18 if number.fract() == 0.0 => Ok(Span::Steps(number as u64)),
            0.0..1.0 => Ok(Span::Share(number)),
            _ => Err(E::invalid_value(de::Unexpected::Float(number), &self)),
        }
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Span, E> {
        let before = |unit: &str| text.strip_suffix('s').unwrap_or(text).strip_suffix(unit).map(str::trim);
        let epochs = before("epoch").and_then(|count| count.parse().ok()).map(Span::Epochs);
        let span = epochs.or_else(|| before("step")?.parse().ok().map(Span::Steps));
        span.filter(|span| span.is_valid()).ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SpanVisitor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_are_steps_shares_or_epochs_and_survive_a_round_trip() {
        let timeline = Timeline { steps: 200, samples: 100, batch: 8 };
        for (text, steps) in [("0", 0), ("7", 7), ("1e2", 100), ("0.05", 10), ("\"1 epoch\"", 13), ("\"3 steps\"", 3)] {
            let span: Span = serde_json::from_str(text).unwrap();
            assert_eq!(timeline.steps_in(span), steps, "{text}");
            assert_eq!(serde_json::from_value::<Span>(serde_json::json!(span)).unwrap(), span);
        }
        for text in ["-1", "2.5", "\"soon\"", "\"-1 epochs\"", "\"nan epochs\"", "\"1.5 steps\""] {
            assert!(serde_json::from_str::<Span>(text).unwrap_err().to_string().contains("2 epochs"), "{text}");
        }
    }
}
