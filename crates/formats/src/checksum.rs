//! The checksums of files.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use sha2::{Digest, Sha256};

use crate::{Error, Result};

/// The SHA-256 of a file, in lower-case hex.
pub fn sha256(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    hash::<Sha256>("", path, &AtomicBool::new(false)).map_err(|cause| Error::reading(path, cause))
}

/// The digest of `header` and then the file. Fails with [`io::ErrorKind::Interrupted`] once `stop` is set.
pub(crate) fn hash<D: Digest>(header: &str, path: &Path, stop: &AtomicBool) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut hasher = D::new_with_prefix(header);
    let mut block = vec![0; 1 << 20];
    while !stop.load(Ordering::Relaxed) {
        let length = file.read(&mut block)?;
        if length == 0 {
            return Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect());
        }
        hasher.update(&block[..length]);
    }
    Err(io::ErrorKind::Interrupted.into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_test_vector_of_fips_180_is_met() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "abc").unwrap();
        assert_eq!(super::sha256(&file).unwrap(), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    }
}
