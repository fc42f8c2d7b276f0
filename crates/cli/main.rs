//! The `sconce` command: it parses, calls the library, and prints.

mod commands;
mod common;
mod console;
mod data_args;
mod embedded;
mod escape;
mod idle_flags;
mod interrupt;
mod journal;
mod supervisor;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::process::ExitCode;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};
use sconce::runtime::supervised::{self, Message};
use sconce::train::Ranks;
use sconce::{Error, ErrorKind, Result};

use crate::commands::Command;
use crate::common::Common;
use crate::console::Console;

/// Trains and evaluates ViT-MAE decoders and runs Qwen3, with the right answer on whatever machine it lands on.
#[derive(Parser)]
#[command(name = "sconce", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: Common,
}

const EXAMPLES: &str = "Examples:
  sconce train                                  Train a small decoder on the built-in photos
  sconce eval facebook/vit-mae-base photos/     Evaluate a model on a folder of images
  sconce chat                                   Talk to Qwen3
  sconce serve                                  Serve it to OpenAI clients
  sconce doctor                                 Show what computes correctly on this machine

Exit codes: 0 done, 1 the run failed, 2 bad usage or input, 3 no safe way to compute, 86 a sanitizer finding.";

/// How long a rank waits for the others before it says so.
const QUIET_WAIT: Duration = Duration::from_secs(5);

fn main() -> ExitCode {
    if sconce::runtime::serve_probes() {
        return ExitCode::SUCCESS;
    }
    let matches = Cli::command().try_get_matches().unwrap_or_else(|error| exit_on_usage(&error));
    let Cli { command, common } = Cli::from_arg_matches(&matches).unwrap_or_else(|error| exit_on_usage(&error));
    let console = Console::new(common.json, Ranks::launched_as().filter(|_| command.is_shared()));
    // It outlives the last message: a launcher kills the other ranks as soon as one has left with an error.
    let mut ranks = Ranks::default();
    let outcome = supervised::attach().and_then(|is_job| {
        if command.is_supervised() && !is_job {
            return supervisor::supervise(&command, &common, &console);
        }
        keep_freed_memory();
        let outcome = start(&command, &matches, &common, &console).and_then(|joined| {
            ranks = joined;
            ranks.run(|| command.run(&common, &console, &ranks))
        });
        match outcome.map_err(|error| supervisor::advise(error, &command)) {
            // Among several ranks, the one that speaks for the job must say so before a launcher ends it.
            Err(error) if is_job && error.kind() == ErrorKind::DeviceFault && ranks.size() == 1 => {
                supervised::send(&Message::LostDevice(Some(error.to_string())));
                Ok(1)
            }
            outcome => outcome,
        }
    });
    ExitCode::from(outcome.unwrap_or_else(|error| {
        if ranks.is_first() || ranks.is_cut_off() {
            console.error(&error);
        }
        exit_code(&error)
    }))
}

/// Prints the help or a usage error. An error quotes its argument, which may be a file's name from a glob.
fn exit_on_usage(error: &clap::Error) -> ! {
    let arguments: Vec<String> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    let escaped: Vec<String> = arguments.iter().map(|word| escape::line(word)).collect();
    if escaped == arguments {
        error.exit();
    }
    match Cli::command().try_get_matches_from(escaped) {
        Err(tame) if tame.kind() == error.kind() => tame.exit(),
        _ => {
            std::io::stderr().write_all(escape::lines(&error.to_string()).as_bytes()).ok();
            std::process::exit(error.exit_code())
        }
    }
}

/// Readies the job's process, and joins any other ranks.
fn start(command: &Command, matches: &ArgMatches, common: &Common, console: &Console) -> Result<Ranks> {
    if command.is_supervised() {
        interrupt::leave_no_litter()?;
    }
    idle_flags::announce(matches, common, console);
    if !command.is_shared() {
        return command.join(common);
    }
    if let Some(note) = Ranks::why_alone() {
        console.notice(&note);
    }
    let (joining, joined) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            if joined.recv_timeout(QUIET_WAIT) == Err(RecvTimeoutError::Timeout)
                && let Some(note) = Ranks::what_is_awaited()
            {
                console.notice(&note);
            }
        });
        let ranks = command.join(common);
        drop(joining);
        ranks
    })
}

fn exit_code(error: &Error) -> u8 {
    match error.kind() {
        ErrorKind::Input => 2,
        ErrorKind::NoSafeRoute => 3,
        _ => 1,
    }
}

/// glibc gives large blocks back to the system when they are freed, and every step then pays to fault them in again.
fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: these only change the allocator's settings.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
    }
}
