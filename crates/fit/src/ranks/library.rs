//! A C library that is loaded at run time, so that no build needs it.

use std::path::Path;

use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_NOW};
use sconce_runtime::{Error, Result};

/// It is never unloaded, since its threads may outlive any value of ours.
#[derive(Clone, Copy)]
pub(super) struct Library(&'static unix::Library);

/// libloading keeps the system's own words in an error's source.
fn reason(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or(error.to_string(), ToString::to_string)
}

impl Library {
    pub(super) fn open(name: &Path) -> Result<Self> {
        // SAFETY: MPI and NCCL are made to be loaded so. Their plugins look for their symbols among the global ones.
        let handle = unsafe { unix::Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL) };
        let handle =
            handle.map_err(|error| Error::input(format!("cannot load {}: {}", name.display(), reason(&error))))?;
        Ok(Self(Box::leak(Box::new(handle))))
    }

    /// A function, or the address of a variable.
    ///
    /// # Safety
    /// `T` must be the pointer type that the library's header gives `symbol`.
    pub(super) unsafe fn get<T: Copy>(self, symbol: &str) -> Result<T> {
        // SAFETY: the caller's promise.
        let found = unsafe { self.0.get::<T>(symbol) };
        found.map(|symbol| *symbol).map_err(|error| Error::input(reason(&error)))
    }
}
