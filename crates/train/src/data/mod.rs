//! Images, the places people keep them, and the threads that feed them to a model.
//!
//! Every source is reduced to one operation, "load image *i*", and every random choice is derived from a sample's
//! position in the run. What a model sees therefore depends on neither the container, nor the number of workers, nor
//! the step at which a run was resumed.

mod batches;
mod catalog;
mod classes;
mod dataset;
mod decode;
mod image;
mod notes;
mod prefetch;
mod resize;
mod samples;
mod sources;
mod splits;
#[cfg(test)]
pub(crate) mod testing;
mod transform;

pub use self::image::Image;
pub(crate) use self::image::array_header;
pub(crate) use batches::TrainingBatches;
pub(crate) use catalog::{ALL_SPLITS, Catalog};
pub(crate) use classes::Classes;
pub use dataset::{Dataset, Skipped};
pub use resize::Filter;
pub(crate) use samples::{Prepare, Sample, Samples};
#[doc(hidden)]
pub use sconce_formats::npy::read_npy_f32;
pub(crate) use splits::{Part, Role, describe as describe_splits};
pub use transform::Transform;
