//! Sconce.
