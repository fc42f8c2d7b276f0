//! Runs whose data, folder or launcher misbehaves.
