//! One file for each command. Each returns the process's exit code.

mod bench;
mod bench_nn;
mod bench_qwen3;
mod bench_serve;
mod chat;
mod compare;
mod completions;
mod convert;
mod decode;
mod doctor;
mod doctor_program;
mod encode;
mod eval;
mod export;
mod generate;
mod image_model;
mod inspect;
mod judges;
mod latent_stats;
mod linear_probe;
mod outputs;
mod perplexity;
mod reconstruct;
mod sanitize;
mod serve;
mod train;

use std::path::PathBuf;

pub use chat::HeldTerminal;
use sconce::Result;
use sconce::train::Ranks;
pub use serve::LISTENER;
pub use train::RUN_FOLDER;

use crate::common::Common;
use crate::console::Console;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Train a decoder. With no arguments, a small one on the built-in photos
    Train(train::Args),
    /// Evaluate a model on images
    Eval(eval::Args),
    /// Write a model's reconstructions of images
    Reconstruct(reconstruct::Args),
    /// Take the mean and variance of an RAE's latents over images
    LatentStats(latent_stats::Args),
    /// Write the latents of images, as shards
    Encode(encode::Args),
    /// Draw the pictures of an RAE's latents
    Decode(decode::Args),
    /// Score one set of images against another, by PSNR, SSIM, LPIPS or FID
    Compare(compare::Args),
    /// Classify images by a model's frozen features, with k-NN and a linear classifier
    LinearProbe(linear_probe::Args),
    /// Answer or continue prompts with a language model
    Generate(generate::Args),
    /// Talk to a language model
    Chat(chat::Args),
    /// Serve a language model to OpenAI clients
    Serve(serve::Args),
    /// Score how well a language model predicts a text
    Perplexity(perplexity::Args),
    /// Show what computes correctly on this machine, in a form fit for a bug report
    Doctor(doctor::Args),
    /// List a checkpoint's tensors, and the devices that they were saved on and load on
    Inspect(inspect::Args),
    /// Copy a checkpoint's tensors to one safetensors file
    Convert(convert::Args),
    /// Write an image model as a folder that transformers, diffusers or RAE's own code loads
    Export(export::Args),
    /// Run a program under compute-sanitizer, to find the line of a bad device access
    Sanitize(sanitize::Args),
    /// Time a job on random weights
    #[command(subcommand, after_help = "Examples:\n  sconce bench decoder --size S\n  sconce bench qwen3 --size 0.6B")]
    Bench(bench::Job),
    /// Print a script that makes a shell complete commands and flags
    Completions(completions::Args),
}

impl Command {
    pub fn run(&self, common: &Common, console: &Console, ranks: &Ranks) -> Result<u8> {
        match self {
            Self::Train(args) => train::run(args, common, console, ranks),
            Self::Eval(args) => eval::run(args, common, console, ranks),
            Self::Reconstruct(args) => reconstruct::run(args, common, console),
            Self::LatentStats(args) => latent_stats::run(args, common, console, ranks),
            Self::Encode(args) => encode::run(args, common, console, ranks),
            Self::Decode(args) => decode::run(args, common, console, ranks),
            Self::Compare(args) => compare::run(args, common, console),
            Self::LinearProbe(args) => linear_probe::run(args, common, console),
            Self::Generate(args) => generate::run(args, common, console),
            Self::Chat(args) => chat::run(args, common, console),
            Self::Serve(args) => serve::run(args, common, console),
            Self::Perplexity(args) => perplexity::run(args, common, console),
            Self::Doctor(args) if !args.program.is_empty() => doctor_program::run(&args.program, common, console),
            Self::Doctor(args) => doctor::run(args, common, console),
            Self::Inspect(args) => inspect::run(args, common, console),
            Self::Convert(args) => convert::run(args, console),
            Self::Export(args) => export::run(args, common, console),
            Self::Sanitize(args) => sanitize::run(args, common, console),
            Self::Bench(job) => bench::run(job, common, console),
            Self::Completions(args) => Ok(completions::run(args, console)),
        }
    }

    /// Whether the processes that a launcher starts share one job. Otherwise each runs the command for itself.
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Train(_) | Self::Eval(_) | Self::LatentStats(_) | Self::Encode(_) | Self::Decode(_))
    }

    pub fn join(&self, common: &Common) -> Result<Ranks> {
        match self {
            _ if !self.is_shared() => Ok(Ranks::default()),
            Self::Train(args) if Ranks::launched_as().is_some() => Ranks::for_training(&args.config(common, 1)?.0),
            _ => Ranks::join(common.rank_timeout),
        }
    }

    /// The others compute nothing themselves.
    pub fn is_supervised(&self) -> bool {
        match self {
            Self::Sanitize(_) | Self::Completions(_) => false,
            Self::Doctor(args) => args.program.is_empty(),
            _ => true,
        }
    }

    pub fn prompts_file(&self) -> Option<PathBuf> {
        if let Self::Generate(args) = self { args.prompts_file() } else { None }
    }

    /// The folder of a training run.
    pub fn run_folder(&self) -> Option<PathBuf> {
        if let Self::Train(args) = self { Some(args.folder()) } else { None }
    }
}
