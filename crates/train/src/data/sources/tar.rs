//! WebDataset shards: tar files, indexed by seeking from header to header and then read in place.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::{Component, Path, PathBuf};

use sconce_runtime::{Error, Result};
use tar::{Archive, EntryType};

use super::storage::{self, Extent};
use super::{Contents, Source, folder};
use crate::data::{Image, decode};

struct Member {
    name: Box<str>,
    /// `None` for a member whose bytes are not in the archive in one piece.
    extent: Option<Extent>,
}

struct Shard {
    path: PathBuf,
    members: Vec<Member>,
}

pub(super) fn open(path: &Path) -> Result<Contents> {
    let file = File::open(path).map_err(Error::input)?;
    let members = index(file).map_err(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof => Error::input("the archive is truncated"),
        // The parser's own message quotes the bad header, which is binary noise.
        _ if cause.raw_os_error().is_none() => Error::input("it is damaged, or is not an uncompressed tar archive"),
        _ => Error::input(cause),
    })?;
    if members.is_empty() {
        return Ok(Contents::Other("no member is an image".into()));
    }
    Ok(Contents::Images(Box::new(Shard { path: path.to_owned(), members })))
}

pub(super) fn refuse_compressed() -> Result<Contents> {
    Err(Error::input("a compressed tar archive cannot be read out of order").advise("Decompress it to a .tar file"))
}

fn index(file: File) -> io::Result<Vec<Member>> {
    let file_bytes = file.metadata()?.len();
    let (mut members, mut stored) = (Vec::new(), HashMap::new());
    for entry in Archive::new(file).entries_with_seek()? {
        let mut entry = entry?;
        let (path, kind) = (entry.path()?.into_owned(), entry.header().entry_type());
        let extent = match kind {
            EntryType::Regular | EntryType::Continuous => {
                let (start, length) = (entry.raw_file_position(), entry.size());
                if start.saturating_add(length) > file_bytes {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                stored.insert(path.clone(), Extent { start, length });
                Some(Extent { start, length })
            }
            EntryType::Link => entry.link_name()?.and_then(|target| stored.get(&*target).copied()),
            EntryType::Symlink | EntryType::GNUSparse => None,
            _ => continue,
        };
        let hidden = path.components().any(|part| matches!(part, Component::Normal(name) if folder::is_hidden(name)));
        if !hidden && folder::is_image(&path, || Some(&mut entry)) {
            members.push(Member { name: path.to_string_lossy().trim_start_matches("./").into(), extent });
        }
    }
    Ok(members)
}

impl Source for Shard {
    fn len(&self) -> usize {
        self.members.len()
    }

    fn name(&self, index: usize) -> String {
        format!("/{}", self.members[index].name)
    }

    fn load(&self, index: usize) -> Result<Image> {
        let extent = self.members[index].extent.ok_or_else(|| Error::input("it is a link or a sparse file"))?;
        decode::bytes(&storage::read(&self.path, extent)?)
    }

    fn stored_size(&self, index: usize) -> u64 {
        self.members[index].extent.map_or(0, |extent| extent.length)
    }
}
