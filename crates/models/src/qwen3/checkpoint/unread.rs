//! A matrix whose name and shape have been checked, and whose values have not been read.

use std::sync::Arc;

use sconce_runtime::Result;
use sconce_runtime::ops::{Format, Matrix};

#[derive(Clone)]
pub(in crate::qwen3) struct Unread {
    pub format: Format,
    pub shape: [usize; 2],
    /// What the user should know about the way it is read.
    pub notice: Option<&'static str>,
    read: Arc<dyn Fn() -> Result<Matrix> + Send + Sync>,
}

impl Unread {
    /// For a layout that has to be converted or examined. A model on a GPU then needs the host's memory for one layer only.
    pub fn new(format: Format, shape: [usize; 2], read: impl Fn() -> Result<Matrix> + Send + Sync + 'static) -> Self {
        Self { format, shape, notice: None, read: Arc::new(read) }
    }

    pub fn read(&self) -> Result<Matrix> {
        (self.read)()
    }
}

impl From<Matrix> for Unread {
    fn from(mapped: Matrix) -> Self {
        Self::new(mapped.format(), mapped.shape(), move || Ok(mapped.clone()))
    }
}
