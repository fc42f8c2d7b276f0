//! What the Hub says about a file. Its commit and its ETag become paths in the cache, so both are checked here.

use std::time::Duration;

use crate::{Error, Result};
use ureq::http::StatusCode;

use super::http::{Client, Response, header};
use super::retry::Failure;
use crate::source::cache::is_commit;

/// Leaves room for the endings of a blob's lock and of its partial file.
const MAX_ETAG: usize = 200;

pub(super) struct RemoteFile {
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
}

pub(super) enum Description {
    File(RemoteFile),
    /// With the commit that lacks it. A mirror may name none.
    Absent(Option<String>),
}

pub(super) fn describe(
    client: &Client,
    address: &str,
    revision: &str,
    limit: Duration,
) -> Result<Description, Failure> {
    let response = client.head(address, limit)?;
    let commit = header(&response, "x-repo-commit").filter(|commit| is_commit(commit)).map(str::to_owned);
    let refuse = |cause: &str, advice: &str| Err(Failure::Final(Error::input(cause).advise(advice)));
    match (response.status(), header(&response, "x-error-code")) {
        (StatusCode::NOT_FOUND, Some("RevisionNotFound")) => {
            refuse("the Hub has no such revision", "Check the spelling of the branch, tag or commit")
        }
        (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) | (StatusCode::NOT_FOUND, Some("RepoNotFound")) => {
            refuse(
                "it is not a folder, and the Hub does not have it or refuses access",
                "Check the spelling. If the model is gated or private, accept its terms on its page and set HF_TOKEN",
            )
        }
        (StatusCode::NOT_FOUND, _) => Ok(Description::Absent(commit)),
        (status, _) if status.is_success() || status.is_redirection() => {
            let commit =
                commit.ok_or_else(|| Failure::lasting("the answer names no valid commit, as a Hub's would"))?;
            if is_commit(revision) && !revision.eq_ignore_ascii_case(&commit) {
                return Err(Failure::lasting(format!("the Hub answered for the commit {commit}, not {revision}")));
            }
            let etag = etag(&response).ok_or_else(|| Failure::lasting("the answer has no usable ETag"))?;
            Ok(Description::File(RemoteFile { commit, etag, size: size(&response) }))
        }
        _ => Err(Failure::of_status(&response)),
    }
}

fn etag(response: &Response) -> Option<String> {
    let quoted = header(response, "x-linked-etag").or(header(response, "etag"))?;
    let etag = quoted.trim_start_matches("W/").trim_matches('"');
    let is_plain = etag.bytes().all(|byte| byte.is_ascii_graphic() && !b"/\\".contains(&byte));
    (is_plain && !etag.starts_with('.') && (1..=MAX_ETAG).contains(&etag.len())).then(|| etag.to_owned())
}

/// A redirect's length is not the file's, and some mirrors give 0 for every HEAD.
fn size(response: &Response) -> Option<u64> {
    let own = header(response, "content-length").filter(|_| response.status().is_success());
    header(response, "x-linked-size").or(own)?.parse().ok().filter(|&size| size > 0)
}
