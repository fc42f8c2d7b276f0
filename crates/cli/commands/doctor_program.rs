//! `sconce doctor -- COMMAND`.

use std::ffi::OsString;
use std::process::Command;

use sconce::runtime::doctor::examine_program;
use sconce::{Error, Result};
use serde_json::json;

use crate::common::Common;
use crate::console::{Console, table};
use crate::interrupt;

pub fn run(words: &[OsString], common: &Common, console: &Console) -> Result<u8> {
    let mut program = Command::new(&words[0]);
    program.args(&words[1..]);
    if common.json {
        program.stdout(std::io::stderr());
    }
    // Ctrl-C ends the program, and what it has loaded by then is still worth a report.
    interrupt::outlive_ctrl_c()?;
    let scratch = tempfile::tempdir().map_err(|cause| Error::writing(&std::env::temp_dir(), cause))?;
    let found = examine_program(&mut program, scratch.path())?;

    let libraries: Vec<String> = found.libraries.iter().map(|path| path.display().to_string()).collect();
    let ending = ["program".into(), format!("ended with {}", found.status)];
    let mut text = table([ending].into_iter().chain(libraries.iter().map(|path| ["library".into(), path.clone()])));
    if libraries.is_empty() {
        text += "\nit loaded none of NVIDIA's libraries, so there was nothing to examine";
    } else if found.problems.is_empty() {
        text += "\nno problem was found in its libraries";
    }
    for problem in &found.problems {
        text += &format!("\nproblem: {problem}\n");
    }
    console
        .result(json!({ "libraries": libraries, "problems": found.problems, "exit_code": found.status.code() }), text);
    Ok(if found.problems.is_empty() { 0 } else { 3 })
}
