//! The file that `generate --out` writes: a line for each request, added as it ends.

use std::collections::{HashMap, HashSet};
use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Seek, Write};
use std::path::{Path, PathBuf};

use sconce::{Error, Result};
use sconce_formats::staged::StagedFile;
use serde::Deserialize;
use serde_json::{Map, Value, json};

pub struct Results {
    path: PathBuf,
    file: File,
    /// The lines of the input that an earlier run answered.
    pub answered: HashSet<usize>,
}

/// What a line of the file says of its request.
#[derive(Deserialize)]
struct Stamp {
    line: usize,
    request_crc: String,
    error: Option<String>,
}

/// Tells a request from another that has taken its line since.
fn crc(request: &str) -> String {
    format!("{:08x}", crc32fast::hash(request.trim().as_bytes()))
}

impl Results {
    /// Opens it for the numbered `requests`. With `resume` its answers stay, and its errors go, to be tried again.
    pub fn open(path: &Path, requests: &[(usize, &str)], resume: bool) -> Result<Self> {
        let mut results = Self { path: path.into(), file: lock(path)?, answered: HashSet::new() };
        let is_empty = results.file.metadata().map_err(|cause| Error::reading(path, cause))?.len() == 0;
        if !is_empty && !resume {
            let error = Error::input(format!("{} is not empty", path.display()));
            return Err(error.advise("Add --resume to answer the lines that it lacks, or choose another file"));
        }
        if !is_empty {
            results.keep_answers(&requests.iter().copied().collect())?;
        }
        Ok(results)
    }

    fn keep_answers(&mut self, requests: &HashMap<usize, &str>) -> Result<()> {
        let path = &self.path;
        let mut kept = StagedFile::create(path)?;
        let mut reader = BufReader::new(&self.file);
        reader.rewind().map_err(|cause| Error::reading(path, cause))?;
        let mut text = Vec::new();
        for number in 1.. {
            text.clear();
            reader.read_until(b'\n', &mut text).map_err(|cause| Error::reading(path, cause))?;
            let refuse =
                |cause: String| Error::reading(path, format!("line {number} {cause}")).advise("Choose another --out");
            let line = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&text).trim_ascii();
            let stamp: Stamp = match serde_json::from_slice(line) {
                Ok(stamp) => stamp,
                Err(_) if text.is_empty() => break,
                Err(_) if line.is_empty() => continue,
                // A run that is killed can leave the start of a line.
                Err(cause) if cause.is_eof() && !text.ends_with(b"\n") && begins_as_ours(line) => break,
                Err(cause) => return Err(refuse(format!("is no result of `generate`: {cause}"))),
            };
            if stamp.error.is_some() {
                continue;
            }
            if requests.get(&stamp.line).is_none_or(|request| crc(request) != stamp.request_crc) {
                return Err(refuse(format!("answers line {} of the prompts, which has changed since", stamp.line)));
            }
            self.answered.insert(stamp.line);
            kept.write(|file| file.write_all(&[line, b"\n"].concat()))?;
        }
        kept.publish()?;
        self.file = lock(path)?;
        Ok(())
    }

    /// Adds what came of `request`, which stands on that `line`.
    pub fn add(&mut self, line: usize, request: &str, id: Option<Value>, fields: Map<String, Value>) -> Result<()> {
        let mut result = Map::from_iter([("line".into(), json!(line)), ("id".into(), json!(id))]);
        result.extend(fields);
        result.insert("request_crc".into(), crc(request).into());
        // In one write, so that a kill leaves at most the last line unfinished.
        let text = format!("{}\n", Value::Object(result));
        self.file.write_all(text.as_bytes()).map_err(|cause| Error::writing(&self.path, cause))
    }
}

fn begins_as_ours(line: &[u8]) -> bool {
    line.iter().zip(br#"{"line":"#).all(|(found, ours)| found == ours)
}

fn lock(path: &Path) -> Result<File> {
    let folder = path.parent().unwrap_or(Path::new(""));
    let opened =
        std::fs::create_dir_all(folder).and_then(|()| File::options().read(true).append(true).create(true).open(path));
    let file = opened.map_err(|cause| Error::writing(path, cause))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::input(format!("another run is writing {}", path.display()))),
        // Some network file systems have no locks.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
    }
}
