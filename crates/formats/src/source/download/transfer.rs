//! Brings a file's bytes into `blobs/ETAG.incomplete`, going on from whatever an earlier attempt or run left there.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::atomic::AtomicBool;

use crate::{Error, Result};
use ureq::http::StatusCode;

use super::describe::RemoteFile;
use super::http::{Response, header};
use super::retry::{Failure, Retries};
use super::{Event, Job};
use crate::source::checksum::Checksum;

/// Downloads that may fail the checksum. The first may have gone on from a damaged part.
const MAX_DOWNLOADS: usize = 2;

pub(super) fn length(path: &Path) -> u64 {
    path.metadata().map_or(0, |file| file.len())
}

impl Job {
    /// Leaves the whole file at `partial`, and only if it matches its checksum.
    pub(super) fn transfer(&self, remote: &RemoteFile, partial: &Path, retries: &mut Retries) -> Result<()> {
        for _ in 0..MAX_DOWNLOADS {
            self.complete(remote, partial, retries)?;
            let Some(checksum) = Checksum::from_etag(&remote.etag) else {
                self.notify("the Hub gives no checksum, so only its length is checked".into());
                return Ok(());
            };
            if checksum.matches(partial, &AtomicBool::new(false)).map_err(|cause| self.unwritable(cause))? {
                return Ok(());
            }
            fs::remove_file(partial).map_err(|cause| self.unwritable(cause))?;
        }
        let cause = format!("what arrived did not match the Hub's checksum {}, {MAX_DOWNLOADS} times", remote.etag);
        Err(Error::failed(cause).advise("It was not cached. Check HF_ENDPOINT, any proxy and the disk, and try again"))
    }

    fn complete(&self, remote: &RemoteFile, partial: &Path, retries: &mut Retries) -> Result<()> {
        let mut furthest = length(partial);
        while let Err(failure) = self.attempt(remote, partial) {
            if length(partial) > furthest {
                furthest = length(partial);
                retries.note_progress();
            }
            retries.pause(failure, |notice| self.notify(notice))?;
        }
        Ok(())
    }

    fn attempt(&self, remote: &RemoteFile, partial: &Path) -> Result<(), Failure> {
        let unwritable = |cause| Failure::Final(self.unwritable(cause));
        let mut file = File::options().write(true).create(true).truncate(false).open(partial).map_err(unwritable)?;
        let offset = length(partial);
        if remote.size == Some(offset) {
            return Ok(());
        }
        // By commit, as the branch may have moved. The Hub is asked each time, as the addresses it redirects to expire.
        let response = self.client.get(&self.client.address(&self.id, &remote.commit, &self.name), offset)?;
        let (start, total) = match extent(&response) {
            Some((start, total)) if start <= offset && total.is_none_or(|total| offset <= total) => (start, total),
            None if response.status().as_u16() >= 300 && response.status() != StatusCode::RANGE_NOT_SATISFIABLE => {
                return Err(Failure::of_status(&response));
            }
            _ => {
                fs::remove_file(partial).map_err(unwritable)?;
                return Err(Failure::passing("the Hub did not send the bytes that were asked for"));
            }
        };
        if let (Some(announced), Some(total)) = (remote.size, total)
            && announced != total
        {
            return Err(Failure::lasting(format!("the Hub sends {total} bytes where it announced {announced}")));
        }
        // Written in place, so that two writers on a file system without locks do each other no harm.
        file.seek(SeekFrom::Start(start)).map_err(unwritable)?;
        self.receive(response, &mut file, start, remote.size.or(total))?;
        file.sync_all().map_err(unwritable)
    }

    fn receive(&self, response: Response, file: &mut File, mut done: u64, size: Option<u64>) -> Result<(), Failure> {
        let mut body = response.into_body().into_reader();
        let mut block = vec![0; 1 << 18];
        loop {
            if let Some(total) = size {
                self.send(Event::Progress { done, total });
            }
            let length = match body.read(&mut block) {
                Ok(0) => break,
                Ok(length) => length,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                Err(cause) => return Err(Failure::of_transport(cause.into(), self.hub.patience)),
            };
            done += length as u64;
            if let Some(size) = size.filter(|&size| done > size) {
                return Err(Failure::lasting(format!("the Hub sends more than the {size} bytes that it announced")));
            }
            file.write_all(&block[..length]).map_err(|cause| Failure::Final(self.unwritable(cause)))?;
        }
        match size {
            Some(size) if done < size => Err(Failure::passing(format!("only {done} of {size} bytes arrived"))),
            _ => Ok(()),
        }
    }
}

/// Where in the file the body begins, and the file's size if the response gives it.
fn extent(response: &Response) -> Option<(u64, Option<u64>)> {
    match response.status() {
        StatusCode::OK => Some((0, response.body().content_length())),
        StatusCode::PARTIAL_CONTENT => {
            let (range, total) = header(response, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
            let (start, _) = range.split_once('-')?;
            Some((start.parse().ok()?, total.parse().ok()))
        }
        _ => None,
    }
}
