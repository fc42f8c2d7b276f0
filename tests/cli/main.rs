//! The `sconce` command, run as a user would run it.

mod checkpoints;
mod datasets;
mod doctor_program;
mod downloads;
mod evaluation;
mod everyday_use;
mod faults;
mod fit;
mod harness;
mod latents;
mod layers;
mod library;
mod models;
mod protection;
mod qwen3;
mod qwen3_folders;
mod ranks;
mod recipe;
mod recovery;
mod released;
mod text;
mod threads;
mod training;
mod troubled_runs;
mod vision_settings;
mod weight_files;
