//! What to tell a person whose job has failed.

use sconce::runtime::supervisor::CUT_SHORT;
use sconce::train::{Ranks, checkpoint};
use sconce::{Error, ErrorKind};

use crate::commands::Command;

pub fn with_last_checkpoint(error: Error, run: Option<&std::path::Path>) -> Error {
    match run.map(|run| (run, checkpoint::newest(run))) {
        None => error,
        Some((_, None)) => error.advise("No checkpoint had been written"),
        Some((run, Some(path))) => error.advise(format!(
            "The last good checkpoint is {}: go on with `sconce train --out {} --resume`",
            path.display(),
            quote(&run.to_string_lossy())
        )),
    }
}

/// Adds to a job's own error where its run stands, what the system's words mean, and how to locate a device fault.
pub fn advise(mut error: Error, command: &Command) -> Error {
    let run = command.run_folder();
    for (code, meaning) in [
        (libc::EFBIG, "It is past the file-size limit: raise that with `ulimit -f`, or use another file system"),
        // What a write from a mapped file gets, where a read of it gets SIGBUS.
        (libc::EFAULT, CUT_SHORT),
    ] {
        if error.to_string().contains(&std::io::Error::from_raw_os_error(code).to_string()) {
            error = error.advise(meaning);
        }
    }
    if error.kind() == ErrorKind::DeviceFault {
        let mut words: Vec<String> =
            std::env::args_os().map(|word| quote(&word.to_string_lossy())).filter(|word| word != "--sync").collect();
        if run.is_some() && !words.iter().any(|word| word == "--resume") {
            words.push("--resume".into());
        }
        let (program, line) = (words.first().cloned().unwrap_or_default(), words.join(" "));
        error = error
            .advise(format!("`{line} --sync` names the module, and `{program} sanitize -- {line}` the source line"));
    }
    // After a lone process's device fault, its supervisor says where the run stands.
    if error.kind() == ErrorKind::Input || (error.kind() == ErrorKind::DeviceFault && Ranks::launched_as().is_none()) {
        error
    } else {
        with_last_checkpoint(error, run.as_deref().filter(|run| checkpoint::newest(run).is_some()))
    }
}

/// A word as a shell must be given it.
pub fn quote(word: &str) -> String {
    // Only a zero byte cannot be quoted, and no argument or path has one.
    shlex::try_quote(word).unwrap_or_default().into_owned()
}
