//! The `sconce` command, run as a user would run it.

mod harness;
