//! Runs a command under a supervisor, and says how to go on if even that cannot finish it.

mod advice;

use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use sconce::{Error, Result, Supervisor};
use sconce_formats::staged::StagedFile;
use sconce_formats::text::expand_home;

use self::advice::with_last_checkpoint;
pub use self::advice::{advise, quote};
use crate::commands::{Command, HeldTerminal, LISTENER, RUN_FOLDER};
use crate::common::Common;
use crate::console::Console;

/// What a Rust program exits with after a panic.
const PANIC: i32 = 101;

/// Runs this command line again as a job, and returns its exit code.
pub fn supervise(command: &Command, common: &Common, console: &Console) -> Result<u8> {
    let pipe = named_paths().chain(command.prompts_file()).find(|path| is_pipe(path));
    let mut supervisor = Supervisor::new()
        .restarts(if common.strict { 0 } else { common.restarts })
        .hang_timeout(common.hang_timeout)
        .on_notice(|notice| console.notice(notice))
        .outlives_ctrl_c(matches!(command, Command::Chat(_)))
        .obstacle(
            pipe.map(|pipe| format!("It cannot start again, since {} is a pipe that it has read", pipe.display())),
        )
        .tidy_up(remove_unfinished_files);
    let run = command.run_folder();
    if let Some(folder) = &run {
        supervisor = supervisor.variable(RUN_FOLDER, folder);
    }
    let listener = if let Command::Serve(args) = command { Some(args.listen_for_job()?) } else { None };
    if let Some(listener) = &listener {
        supervisor = supervisor.variable(LISTENER, listener.as_raw_fd().to_string()).searches_briefly(true);
    }
    let _terminal = matches!(command, Command::Chat(_)).then(HeldTerminal::take);
    let error = match supervisor.supervise() {
        Ok(PANIC) => {
            Error::failed("the job stopped on an internal error. Please report it, with the output of `sconce doctor`")
        }
        Ok(code) => return Ok(code as u8),
        Err(error) => error,
    };
    Err(with_last_checkpoint(error, run.as_deref()))
}

fn is_pipe(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.file_type().is_fifo() || file.file_type().is_socket())
}

/// Every argument, taken as a path.
fn named_paths() -> impl Iterator<Item = PathBuf> {
    std::env::args_os().skip(1).map(|argument| {
        let value = argument.to_str().filter(|flag| flag.starts_with("--")).and_then(|flag| flag.split_once('='));
        expand_home(value.map_or(Path::new(&argument), |(_, value)| Path::new(value)))
    })
}

/// An output is staged in the folder that an argument names, or beside the file.
fn remove_unfinished_files(process: u32) {
    let mut folders = std::collections::HashSet::new();
    for path in named_paths().filter_map(|path| std::path::absolute(path).ok()) {
        folders.extend(path.parent().map(Path::to_owned));
        folders.insert(path);
    }
    for folder in folders {
        StagedFile::remove_left_by(process, &folder);
    }
}
