//! Asks the Hub which files a revision has.

use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};

use serde::Deserialize;

use super::POLL;
use super::http::Client;
use super::retry::{Failure, Retries};
use crate::source::Hub;
use crate::source::cache::{Cache, is_commit};
use crate::source::repository::RepositoryId;
use crate::{Error, ErrorKind, Result};

/// Room for some hundred thousand names.
const MAX_BYTES: u64 = 32 << 20;

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

/// The names of the files, which are noted in the cache with the revision's commit.
pub(in crate::source) fn list(hub: &Hub, id: &RepositoryId, revision: &str) -> Result<Vec<String>> {
    let client = Client::new(hub)?;
    let address = client.listing_address(id, revision);
    let (sender, answers) = mpsc::channel();
    let own_hub = hub.clone();
    std::thread::Builder::new()
        .spawn(move || sender.send(ask(&own_hub, &client, &address)).ok())
        .map_err(Error::failed)?;
    let listing = loop {
        match answers.recv_timeout(POLL) {
            Ok(listing) => break listing.map_err(|error| error.within(format!("cannot list the files of {id}")))?,
            Err(RecvTimeoutError::Timeout) if !hub.stop.load(Ordering::Relaxed) => {}
            Err(_) => return Err(Error::new(ErrorKind::Cancelled, format!("the listing of {id} was cancelled"))),
        }
    };
    if !is_commit(&listing.sha) || is_commit(revision) && !revision.eq_ignore_ascii_case(&listing.sha) {
        return Err(Error::failed(format!("the Hub's listing of {id} is not of the commit that was asked for")));
    }
    let names: Vec<String> = listing.siblings.into_iter().map(|file| file.rfilename).collect();
    // With a read-only cache, the Hub is merely asked again.
    _ = Cache::of(hub, id).set_listing(revision, &listing.sha, &names);
    Ok(names)
}

fn ask(hub: &Hub, client: &Client, address: &str) -> Result<Listing> {
    let attempt = || {
        let mut response = client.get(address, 0)?;
        if !response.status().is_success() {
            return Err(Failure::of_status(&response));
        }
        let body = response.body_mut().with_config().limit(MAX_BYTES).read_to_vec().map_err(|cause| match cause {
            ureq::Error::BodyExceedsLimit(_) => Failure::lasting(format!("the answer is over {MAX_BYTES} bytes")),
            cause => Failure::of_transport(cause, hub.patience),
        })?;
        serde_json::from_slice(&body).map_err(|cause| Failure::lasting(format!("the answer is no listing: {cause}")))
    };
    let mut retries = Retries::default();
    loop {
        match attempt() {
            Ok(listing) => return Ok(listing),
            Err(failure) => retries.pause(failure, |notice| hub.notify(notice))?,
        }
    }
}
