//! A file that its authors publish at an address of their own, and not on the Hub.

use std::path::PathBuf;

use super::Hub;
use crate::{Error, Result, sha256};

/// Names a folder on the web that has such files under their own names. `none` turns their download off.
const MIRROR: &str = "SCONCE_WEIGHTS_MIRROR";

/// A file whose bytes are known beforehand.
#[derive(Clone, Copy, Debug)]
pub struct Published<'a> {
    /// Where it is. The last part is its name.
    pub address: &'a str,
    /// Its checksum, in lower-case hex.
    pub sha256: &'a str,
    /// Its length.
    pub bytes: u64,
}

impl Published<'_> {
    /// The name of the file.
    pub fn name(&self) -> &str {
        self.address.rsplit('/').next().unwrap_or_default()
    }

    /// Its path in Sconce's cache. It is downloaded unless it is there and whole.
    pub fn fetch(&self, hub: &Hub) -> Result<PathBuf> {
        let path = hub.own_stamps.with_file_name("published").join(self.name());
        if sha256(&path).is_ok_and(|found| found == self.sha256) {
            return Ok(path);
        }
        let mirror = std::env::var(MIRROR).ok().filter(|mirror| !mirror.is_empty());
        let unavailable = |why: &str| Error::input(format!("{} is not on this machine, and {why}", self.name()));
        if mirror.as_deref() == Some("none") {
            return Err(unavailable(&format!("{MIRROR} is `none`")));
        }
        if !hub.can_download() {
            return Err(unavailable("nothing may be downloaded"));
        }
        #[cfg(feature = "hub")]
        {
            let mirrored = mirror.map(|mirror| format!("{}/{}", mirror.trim_end_matches('/'), self.name()));
            let address = mirrored.as_deref().unwrap_or(self.address);
            super::download::plain::download(hub, &Published { address, ..*self }, &path)
                .map_err(|error| error.within(format!("cannot download {address}")))?;
        }
        Ok(path)
    }
}
