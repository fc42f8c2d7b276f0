//! Downloads a [`Published`] file. It appears in the cache only once it has passed its checksum.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::http::Client;
use super::retry::Failure;
use crate::source::{Download, Hub, Published};
use crate::staged::StagedFile;
use crate::{Error, ErrorKind, Result};

const ATTEMPTS: u32 = 3;
const PAUSE: Duration = Duration::from_millis(250);

pub(in crate::source) fn download(hub: &Hub, file: &Published, path: &Path) -> Result<()> {
    let client = Client::new(hub)?;
    let mut attempts = 0;
    loop {
        attempts += 1;
        match attempt(&client, hub, file, path) {
            Ok(()) => return Ok(()),
            Err(Failure::Final(error)) => return Err(error),
            Err(Failure::Passing(cause, _)) if attempts == ATTEMPTS => {
                return Err(Error::failed(format!("{cause}, in the last of {ATTEMPTS} attempts")));
            }
            Err(Failure::Passing(..)) => std::thread::sleep(PAUSE * attempts),
        }
    }
}

fn attempt(client: &Client, hub: &Hub, file: &Published, path: &Path) -> Result<(), Failure> {
    let mut staged = StagedFile::create(path).map_err(Failure::Final)?;
    let response = client.get(file.address, 0)?;
    if !response.status().is_success() {
        return Err(Failure::passing(format!("the server answered {}", response.status())));
    }
    // One byte more than is due fails the checksum, however many follow.
    let mut body = response.into_body().into_reader().take(file.bytes + 1);
    let (mut hasher, mut block, mut done) = (Sha256::new(), vec![0; 1 << 18], 0);
    while let length @ 1.. = body.read(&mut block).map_err(Failure::passing)? {
        if hub.stop.load(Ordering::Relaxed) {
            return Err(Failure::Final(Error::new(ErrorKind::Cancelled, "it was cancelled")));
        }
        hasher.update(&block[..length]);
        staged.write(|staged| staged.write_all(&block[..length])).map_err(Failure::Final)?;
        done += length as u64;
        if let Some(report) = &hub.on_progress {
            report(&Download { file: file.name().into(), done: done.min(file.bytes), total: file.bytes });
        }
    }
    let found: String = hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
    if found != file.sha256 {
        return Err(Failure::passing(format!("what arrived does not have the checksum {}", file.sha256)));
    }
    staged.publish().map_err(Failure::Final)
}
