//! What an evaluation leaves for people and other tools: picture sheets, arrays and tables.
//!
//! Everything is streamed, so memory does not grow with the data. A file that is useless when half written is made
//! under a hidden name and appears at its path only when finished.

mod csv;
mod evaluation_files;
mod npz;
mod sheet;

pub(crate) use csv::ScoresCsv;
#[doc(hidden)]
pub use evaluation_files::EvaluationFiles;
pub(crate) use npz::NpzWriter;
pub use sheet::sheet;
