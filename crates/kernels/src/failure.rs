//! The causes that the runtime acts on. Each is the `source()` of an [`Error`].

use std::fmt;

use crate::{Error, ErrorKind};

/// A library, the compiler or the driver refused a well-formed launch. Another route may work.
#[derive(Debug)]
pub struct RouteFailure(String);

impl RouteFailure {
    /// The error for a refusal that says `message`.
    ///
    /// One that names a lost context, a lack of memory or a launch limit is of that kind, and is not the route's fault.
    pub fn error(message: impl fmt::Display) -> Error {
        let error = Error::from(candle_core::Error::Msg(message.to_string()));
        if error.kind() == ErrorKind::Failed { error.with_source(Self(message.to_string())) } else { error }
    }
}

impl fmt::Display for RouteFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for RouteFailure {}

/// The work needs the host, or the recorder is busy. The same work can still be launched directly.
#[derive(Debug)]
pub struct CannotRecord;

impl From<CannotRecord> for Error {
    fn from(cause: CannotRecord) -> Self {
        Self::failed(&cause).with_source(cause)
    }
}

impl fmt::Display for CannotRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("this work cannot be recorded")
    }
}

impl std::error::Error for CannotRecord {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refused_launch_is_the_routes_fault() {
        assert!(RouteFailure::error("CUBLAS_STATUS_NOT_SUPPORTED").within("a product").is_caused_by::<RouteFailure>());
        for innocent in
            [RouteFailure::error("CUBLAS_STATUS_ALLOC_FAILED"), Error::failed("no room"), CannotRecord.into()]
        {
            assert!(!innocent.is_caused_by::<RouteFailure>(), "{innocent}");
        }
    }
}
