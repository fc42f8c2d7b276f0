//! A file that takes its place only when it is whole.

use std::fs::{self, Permissions};
use std::io::{self, BufWriter};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sconce_runtime::{Error, Result};
use tempfile::NamedTempFile;

/// A hidden file beside its destination. Dropping it unpublished removes it and leaves an earlier file untouched.
#[derive(Debug)]
pub(crate) struct StagedFile {
    file: BufWriter<NamedTempFile>,
    destination: PathBuf,
}

impl StagedFile {
    /// Also makes any missing folders above `destination`.
    pub fn create(destination: &Path) -> Result<Self> {
        let is_special = destination.metadata().is_ok_and(|existing| !existing.is_file());
        if is_special || destination.file_name().is_none() {
            return Err(Error::input(format!("cannot write {}: it is not a plain file", destination.display())));
        }
        // Write through a link, and do not replace it.
        let destination = if destination.is_symlink() { destination.canonicalize() } else { Ok(destination.into()) }
            .map_err(|cause| Error::writing(destination, cause))?;
        let folder = destination.parent().unwrap_or(Path::new(""));
        let mut builder = tempfile::Builder::new();
        // The umask narrows these as it does for any new file.
        builder.prefix(".partial-").permissions(Permissions::from_mode(0o666));
        let file = fs::create_dir_all(folder)
            .and_then(|()| builder.tempfile_in(folder))
            .map_err(|cause| Error::writing(&destination, cause))?;
        Ok(Self { file: BufWriter::new(file), destination })
    }

    /// Writes a whole small file at once.
    pub fn replace(
        destination: &Path,
        write: impl FnOnce(&mut BufWriter<NamedTempFile>) -> io::Result<()>,
    ) -> Result<()> {
        let mut file = Self::create(destination)?;
        file.write(write)?;
        file.publish()
    }

    /// Runs `write`, and names the destination if it fails.
    pub fn write(&mut self, write: impl FnOnce(&mut BufWriter<NamedTempFile>) -> io::Result<()>) -> Result<()> {
        write(&mut self.file).map_err(|cause| Error::writing(&self.destination, cause))
    }

    pub fn publish(self) -> Result<()> {
        let publish = || -> io::Result<()> {
            let file = self.file.into_inner()?;
            file.as_file().sync_all()?;
            file.persist(&self.destination)?;
            Ok(())
        };
        publish().map_err(|cause| Error::writing(&self.destination, cause))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::data::testing::input_error;

    #[test]
    fn an_abandoned_file_leaves_the_earlier_one_and_no_litter() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("scores.csv");
        fs::write(&path, "earlier").unwrap();
        let mut file = StagedFile::create(&path).unwrap();
        file.write(|file| file.write_all(&[0; 20_000])).unwrap();
        drop(file);
        assert_eq!(fs::read_to_string(&path).unwrap(), "earlier");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[test]
    fn a_folder_is_refused_before_any_work() {
        let folder = tempfile::tempdir().unwrap();
        assert!(input_error(StagedFile::create(folder.path())).contains("not a plain file"));
    }
}
