//! The CUDA libraries that another program loads.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use crate::libraries::{is_nvidias, mismatch};
use crate::{Error, Result};

/// What [`examine_program`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProgramExamination {
    /// NVIDIA's libraries that it or a child of it loaded, each once.
    pub libraries: Vec<PathBuf>,
    /// What is wrong with them, each with its cure.
    pub problems: Vec<String>,
    /// How it ended.
    pub status: ExitStatus,
}

/// Runs `program` to its end, and examines the libraries of each of its processes. It needs no CUDA itself.
///
/// glibc's loader logs them into the empty folder `scratch`, so a process that crashes at once is seen too.
pub fn examine_program(program: &mut Command, scratch: &Path) -> Result<ProgramExamination> {
    let name = program.get_program().display().to_string();
    let status = program.env("LD_DEBUG", "files").env("LD_DEBUG_OUTPUT", scratch.join("loader")).status();
    let status = status.map_err(|cause| Error::input(format!("cannot run {name}: {cause}")))?;

    let unreadable = |cause| Error::reading(scratch, cause);
    let mut logs = Vec::new();
    for entry in std::fs::read_dir(scratch).map_err(unreadable)? {
        logs.push(entry.map_err(unreadable)?.path());
    }
    if logs.is_empty() {
        let problem = format!("{name} could not be watched, since glibc's loader did not start it");
        return Err(Error::failed(problem).advise("Name the program that loads CUDA, not a static or setuid launcher"));
    }
    logs.sort();
    let mut examination = ProgramExamination { libraries: Vec::new(), problems: Vec::new(), status };
    for log in logs {
        for libraries in loaded_by_each_program(&log).map_err(|cause| Error::reading(&log, cause))? {
            add_new(&mut examination.problems, mismatch(&libraries, |name| std::env::var(name).ok()));
            add_new(&mut examination.libraries, libraries);
        }
    }
    Ok(examination)
}

/// The libraries in the order of their loading, for each program that one process became.
fn loaded_by_each_program(log: &Path) -> std::io::Result<Vec<Vec<PathBuf>>> {
    let mut programs = vec![Vec::new()];
    for line in BufReader::new(File::open(log)?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let Some((_, path)) = line.split_once("calling init: ") else { continue };
        let path = Path::new(path);
        if path.file_name().is_some_and(|name| name == "libc.so.6") {
            programs.push(Vec::new());
        } else if is_nvidias(path)
            && let Some(libraries) = programs.last_mut()
        {
            // The link's target may have the release in its name.
            libraries.push(path.canonicalize().ok().filter(|target| is_nvidias(target)).unwrap_or(path.into()));
        }
    }
    Ok(programs)
}

fn add_new<T: PartialEq>(known: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
    for item in items {
        if !known.contains(&item) {
            known.push(item);
        }
    }
}
