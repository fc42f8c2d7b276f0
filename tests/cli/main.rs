//! The `sconce` command, run as a user would run it.

mod checkpoints;
mod evaluation;
mod everyday_use;
mod faults;
mod harness;
mod latents;
mod library;
mod models;
mod protection;
mod qwen3;
mod ranks;
mod recipe;
mod released;
mod training;
