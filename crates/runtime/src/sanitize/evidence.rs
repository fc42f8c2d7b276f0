//! The folder that lets somebody else judge a run later.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, fmt};

use serde::Serialize;
use serde_json::{Map, json};

use super::{Tool, find};
use crate::{Error, Result};

pub(super) const STDOUT: &str = "stdout.txt";
pub(super) const STDERR: &str = "stderr.txt";
pub(super) const LOG: &str = "sanitizer.log";

/// Arguments up to this size are checksummed: scripts and configs, but not weights.
const LARGEST_ARGUMENT_FILE: u64 = 64 << 20;

/// Makes the next numbered folder. Creating it is the claim, so runs at the same time cannot share one.
pub(super) fn new_folder(parent: &Path, tool: Tool) -> Result<PathBuf> {
    fs::create_dir_all(parent).map_err(|error| Error::writing(parent, error))?;
    let mut number = 1;
    loop {
        let folder = parent.join(format!("{tool}-{number:03}"));
        match fs::create_dir(&folder) {
            Ok(()) => return Ok(folder),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
            Err(error) => return Err(Error::writing(&folder, error)),
        }
    }
}

/// Writes `run.json`. It goes first, so that it is there even if the run never ends.
pub(super) fn describe_run(folder: &Path, sanitizer: &Path, options: &[OsString], command: &[OsString]) -> Result<()> {
    let words = |words: &[OsString]| words.iter().map(|word| word.display().to_string()).collect::<Vec<_>>();
    let program = command.first().and_then(|name| find::program(name, &env::var_os("PATH").unwrap_or_default()));
    let is_small_file =
        |path: &PathBuf| fs::metadata(path).is_ok_and(|m| m.is_file() && m.len() <= LARGEST_ARGUMENT_FILE);
    let arguments = command.iter().skip(1).map(PathBuf::from).filter(is_small_file);
    let checksums: Map<_, _> = ([sanitizer.to_owned()].into_iter().chain(program).chain(arguments))
        .map(|path| (path.display().to_string(), json!(sha256(&path).ok())))
        .collect();
    let version = Command::new(sanitizer).arg("--version").stdin(Stdio::null()).output().ok();
    let description = json!({
        "command": words(command),
        "folder": env::current_dir().ok().map(|folder| folder.display().to_string()),
        "sanitizer": sanitizer.display().to_string(),
        "options": words(options),
        "unix_time": SystemTime::now().duration_since(UNIX_EPOCH).ok().map(|time| time.as_secs()),
        "versions": {
            "sconce": env!("CARGO_PKG_VERSION"),
            "sanitizer": version.map(|output| String::from_utf8_lossy(&output.stdout).trim().to_owned()),
            "driver": fs::read_to_string("/proc/driver/nvidia/version").ok(),
            "system": format!("{} {}", env::consts::OS, env::consts::ARCH),
        },
        "sha256": checksums,
    });
    write_json(&folder.join("run.json"), &description)
}

pub(super) fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_text(path, serde_json::to_string_pretty(value).map_err(|error| Error::writing(path, error))?)
}

pub(super) fn write_text(path: &Path, text: impl fmt::Display) -> Result<()> {
    fs::write(path, format!("{text}\n")).map_err(|error| Error::writing(path, error))
}

/// A file that was never written reads as empty.
pub(super) fn read_text(path: &Path) -> Result<String> {
    match fs::read(path) {
        Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        Err(error) => Err(Error::reading(path, error)),
    }
}

fn sha256(path: &Path) -> io::Result<String> {
    let mut hasher = hmac_sha256::Hash::new();
    for_each_block(File::open(path)?, |block| hasher.update(block))?;
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Hands over bytes as soon as they arrive, until the end of `source`.
pub(super) fn for_each_block(mut source: impl Read, mut take: impl FnMut(&[u8])) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        match source.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => take(&buffer[..length]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
