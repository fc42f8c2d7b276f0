//! The one error type of every Sconce crate.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;
use std::sync::Arc;

/// `Result` with Sconce's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for callers that react differently to different failures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, config or input file is missing or malformed.
    Input,
    /// No route computes correctly, or a fallback was needed in strict mode.
    NoSafeRoute,
    /// The device or the host ran out of memory. A smaller batch may fit.
    OutOfMemory,
    /// A launch was refused for its size. A smaller batch may pass.
    LaunchLimit,
    /// A kernel faulted, and the device cannot be used again in this process.
    DeviceFault,
    /// A result is NaN or infinite, and computing in f32 does not cure it.
    NonFinite,
    /// Loss-scaled f16 gradients overflowed. A smaller scale may pass.
    GradientOverflow,
    /// The caller asked for the work to stop.
    Cancelled,
    /// Anything else, such as a full disk or a failed download.
    Failed,
}

/// A failure, with a message that says what happened, where, and what to do.
///
/// Match on its [`kind`](Self::kind): the message is for people, and may change. `?` converts it to and from
/// `candle_core::Error`, and the kind survives the round trip. Its `source()` is the error underneath, if there is one,
/// whose text the message already includes.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    source: Option<Arc<Source>>,
}

type Source = dyn std::error::Error + Send + Sync;

// The source is never changed, so a panic cannot leave it half done.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

impl Error {
    /// An error of any kind.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string(), source: None }
    }

    /// An [`ErrorKind::Input`] error.
    pub fn input(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    /// An [`ErrorKind::Failed`] error.
    pub fn failed(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    /// An input at `path` could not be read or understood.
    #[doc(hidden)]
    pub fn reading(path: &Path, cause: impl fmt::Display) -> Self {
        Self::input(format!("cannot read {}: {cause}", path.display()))
    }

    /// An output at `path` could not be written.
    #[doc(hidden)]
    pub fn writing(path: &Path, cause: impl fmt::Display) -> Self {
        Self::failed(format!("cannot write {}: {cause}", path.display()))
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Keeps the error underneath, for `source()`.
    #[must_use]
    pub fn with_source(self, source: impl Into<Box<Source>>) -> Self {
        Self { source: Some(source.into().into()), ..self }
    }

    /// Whether its source is an `E`.
    #[doc(hidden)]
    pub fn is_caused_by<E: std::error::Error + 'static>(&self) -> bool {
        self.source.as_ref().is_some_and(|source| source.is::<E>())
    }

    /// Puts the file or module where it happened in front of the message.
    #[must_use]
    pub fn within(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Adds what to do about it after the message.
    #[must_use]
    pub fn advise(self, advice: impl fmt::Display) -> Self {
        Self { message: format!("{}. {advice}", self.message.trim_end_matches('.')), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

/// Driver errors after which every call on the context fails.
const CONTEXT_ENDING: [&str; 13] = [
    "CUDA_ERROR_ECC_UNCORRECTABLE",
    "CUDA_ERROR_CONTAINED",
    "CUDA_ERROR_ILLEGAL_ADDRESS",
    "CUDA_ERROR_LAUNCH_TIMEOUT",
    "CUDA_ERROR_ASSERT",
    "CUDA_ERROR_HARDWARE_STACK_ERROR",
    "CUDA_ERROR_ILLEGAL_INSTRUCTION",
    "CUDA_ERROR_MISALIGNED_ADDRESS",
    "CUDA_ERROR_INVALID_ADDRESS_SPACE",
    "CUDA_ERROR_INVALID_PC",
    "CUDA_ERROR_LAUNCH_FAILED",
    "CUDA_ERROR_TENSOR_MEMORY_LEAK",
    "CUDA_ERROR_EXTERNAL_DEVICE",
];

/// What the driver says of kernels that it cannot load on this GPU.
const WRONG_ARCHITECTURE: [&str; 2] = ["CUDA_ERROR_INVALID_PTX", "CUDA_ERROR_NO_BINARY_FOR_GPU"];

/// candle boxes CUDA's errors, so their names in the text are all there is to go by.
fn kind_of_device_message(message: &str) -> ErrorKind {
    let names = |list: &[&str]| list.iter().any(|name| message.contains(name));
    if names(&CONTEXT_ENDING) || names(&["CUDA_ERROR_MPS_CLIENT_TERMINATED"]) {
        ErrorKind::DeviceFault
    } else if names(&["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"]) {
        ErrorKind::OutOfMemory
    } else if names(&["CUDA_ERROR_INVALID_VALUE", "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", "invalid configuration"]) {
        ErrorKind::LaunchLimit
    } else {
        ErrorKind::Failed
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        let mut cause = &error;
        while let candle_core::Error::WithBacktrace { inner, .. } = cause {
            cause = inner;
        }
        if let candle_core::Error::Io(io) = cause
            && let Some(ours) = io.get_ref().and_then(|inner| inner.downcast_ref::<Self>())
        {
            return ours.clone();
        }
        let message = cause.to_string();
        let is_for_another_gpu = WRONG_ARCHITECTURE.iter().any(|name| message.contains(name));
        let error = Self::new(kind_of_device_message(&message), message).with_source(error);
        if is_for_another_gpu {
            return error.advise(
                "candle's own kernels were probably compiled for another kind of GPU. Build with CUDA_COMPUTE_CAP=80, \
                 which runs on every GPU since Ampere",
            );
        }
        error
    }
}

/// Lets `?` pass Sconce's errors through candle code. `Io` is the one variant whose payload can be taken out again.
impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::Io(std::io::Error::other(error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kind_survives_a_trip_through_candle() {
        let back = Error::from(candle_core::Error::from(Error::new(ErrorKind::NoSafeRoute, "broken")).bt());
        assert_eq!((back.kind(), back.to_string().as_str()), (ErrorKind::NoSafeRoute, "broken"));
    }

    #[test]
    fn the_source_survives_context_and_a_trip_through_candle() {
        let cause = std::io::Error::from(std::io::ErrorKind::StorageFull);
        let error = Error::failed("no room").with_source(cause).within("a file").advise("Make room");
        let back = Error::from(candle_core::Error::from(error));
        let source = std::error::Error::source(&back).unwrap().downcast_ref::<std::io::Error>().unwrap();
        assert_eq!(source.kind(), std::io::ErrorKind::StorageFull);
        assert!(back.is_caused_by::<std::io::Error>() && !back.is_caused_by::<fmt::Error>());
    }

    #[test]
    fn driver_errors_are_classified_by_name() {
        let kind = |text: &str| Error::from(candle_core::Error::Msg(text.into())).kind();
        assert_eq!(kind("DriverError(CUDA_ERROR_ILLEGAL_ADDRESS, \"...\")"), ErrorKind::DeviceFault);
        assert_eq!(kind("DriverError(CUDA_ERROR_OUT_OF_MEMORY, \"...\")"), ErrorKind::OutOfMemory);
        assert_eq!(kind("DriverError(CUDA_ERROR_INVALID_VALUE, \"...\")"), ErrorKind::LaunchLimit);
        assert_eq!(kind("shape mismatch"), ErrorKind::Failed);
    }
}
