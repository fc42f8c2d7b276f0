//! Tar files, such as WebDataset shards: indexed by seeking from header to header, and then read in place.
//!
//! A gzipped one is unpacked to the scratch file first.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path};
use std::sync::Arc;

use flate2::bufread::GzDecoder;
use sconce_models::vision::PixelFormat;
use sconce_runtime::{Error, ErrorKind, Result};
use tar::{Archive, EntryType};

use super::kinds::{self, Container, Kind};
use super::scratch::Scratch;
use super::storage::{Extent, Place, Window};
use super::{Contents, Source, folder};
use crate::data::{Image, decode};

/// Archives inside one another, counting the outermost. ImageNet's training set has two.
const MAX_NESTING: usize = 4;

/// A gzipped archive may unpack to this many times its size, and a gibibyte more.
const MAX_EXPANSION: u64 = 200;

const BLOCK: u64 = 512;

/// A longer `.cls` member is no number.
const MAX_CLASS_BYTES: u64 = 32;

struct Member {
    name: Box<str>,
    /// `None` for a member whose bytes are not in the archive in one piece.
    extent: Option<Extent>,
}

struct Shard {
    place: Place,
    members: Vec<Member>,
    /// The `.cls` member of each, if all have one.
    classes: Option<Vec<Extent>>,
}

#[derive(Default)]
struct Index {
    members: Vec<Member>,
    /// The `.cls` members, by their samples.
    classes: HashMap<Box<str>, Extent>,
    /// The extensions of members that may hold pictures and are not read.
    unread: BTreeSet<String>,
    lacks_end_marker: bool,
    has_trailer: bool,
}

pub(super) fn open(path: &Path, scratch: &Arc<Scratch>, remarks: &mut Vec<String>) -> Result<Contents> {
    let file = File::open(path).map_err(Error::input)?;
    let length = file.metadata().map_err(Error::input)?.len();
    let mut head = [0; 6];
    file.read_at(&mut head, 0).map_err(Error::input)?;
    let (place, file, extent) = match head {
        [0x1f, 0x8b, ..] => (Place::Scratch(Arc::clone(scratch)), scratch.file()?, gunzip(&file, length, scratch)?),
        [b'B', b'Z', b'h', _, b'1', b'A'] => return Err(not_gzip("bzip2")),
        [0xfd, b'7', b'z', b'X', b'Z', 0] => return Err(not_gzip("xz")),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => return Err(not_gzip("Zstandard")),
        _ => (Place::File(path.to_owned()), &file, Extent { start: 0, length }),
    };
    let mut index = Index::default();
    index.add(file, extent, "", 1).map_err(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof => Error::input("the archive is truncated"),
        io::ErrorKind::Unsupported => Error::input(cause).advise("Extract it"),
        // The parser's own message quotes the bad header, which is binary noise.
        _ if cause.raw_os_error().is_none() => Error::input("it is damaged, or is not a tar archive"),
        _ => Error::input(cause),
    })?;
    let unread = Vec::from_iter(index.unread).join(", ");
    if index.members.is_empty() {
        let detail = if unread.is_empty() { unread } else { format!(". Extract its members of the kinds {unread}") };
        return Ok(Contents::Other(format!("no member is an image{detail}")));
    }
    if !unread.is_empty() {
        remarks.push(format!("an archive's members of the kinds {unread} are not read"));
    }
    if index.has_trailer {
        remarks.push("what follows an archive's end marker is not read".into());
    }
    if index.lacks_end_marker {
        remarks.push("an archive without its end marker may have been cut short".into());
    }
    let classes = index.members.iter().map(|member| index.classes.get(sample_of(&member.name)).copied()).collect();
    Ok(Contents::Images(Box::new(Shard { place, members: index.members, classes })))
}

/// WebDataset groups members by their paths up to the first dot of the file name.
fn sample_of(name: &str) -> &str {
    let start = name.rfind('/').map_or(0, |slash| slash + 1);
    name[start..].find('.').map_or(name, |dot| &name[..start + dot])
}

fn not_gzip(compression: &str) -> Error {
    Error::input(format!("an archive compressed with {compression} is not read")).advise("Decompress it to a .tar file")
}

fn gunzip(file: &File, length: u64, scratch: &Scratch) -> Result<Extent> {
    let limit = length.saturating_mul(MAX_EXPANSION).saturating_add(1 << 30);
    let mut compressed = BufReader::with_capacity(1 << 16, file);
    let mut whole = Extent { start: scratch.reserve(0), length: 0 };
    // Parallel compressors write many streams, and bsdtar pads the last with zeros.
    while compressed.fill_buf().map_err(Error::input)?.first().is_some_and(|&byte| byte != 0) {
        let stream = GzDecoder::new(&mut compressed).take(limit - whole.length);
        let unpacked = scratch.append(stream).map_err(|error| match error.kind() {
            ErrorKind::Input => error.within("the archive is truncated or damaged"),
            _ => error,
        })?;
        whole.length += unpacked.length;
        if whole.length == limit {
            return Err(Error::input(format!("it unpacks to over {MAX_EXPANSION} times its size"))
                .advise("Decompress it to a .tar file"));
        }
    }
    Ok(whole)
}

/// Whether the archive at `whole` has its end marker after the member that ends at `end`.
fn has_end_marker(file: &File, whole: Extent, end: u64) -> bool {
    let mut block = [0; BLOCK as usize];
    let start = end.min(whole.length).next_multiple_of(BLOCK);
    start + BLOCK <= whole.length
        && file.read_exact_at(&mut block, whole.start + start).is_ok()
        && block.iter().all(|&byte| byte == 0)
}

impl Index {
    /// Adds the images of the archive at `whole`, with `prefix` before their names.
    fn add(&mut self, file: &File, whole: Extent, prefix: &str, nesting: usize) -> io::Result<()> {
        if nesting > MAX_NESTING {
            let cause = format!("its archives are nested more than {MAX_NESTING} deep");
            return Err(io::Error::new(io::ErrorKind::Unsupported, cause));
        }
        let mut archive = Archive::new(Window::new(file, whole));
        // Shards that were joined with `cat` have end markers in the middle.
        archive.set_ignore_zeros(true);
        let mut stored = HashMap::new();
        let mut end = 0;
        for entry in archive.entries_with_seek()? {
            let mut entry = match entry {
                Err(cause) if cause.raw_os_error().is_none() && end > 0 && has_end_marker(file, whole, end) => {
                    self.has_trailer = true;
                    break;
                }
                entry => entry?,
            };
            let path = entry.path()?.into_owned();
            let entry_type = entry.header().entry_type();
            // A sparse file's size counts its holes.
            let size = if entry_type.is_gnu_sparse() { entry.header().entry_size()? } else { entry.size() };
            end = entry.raw_file_position().saturating_add(size);
            let extent = match entry_type {
                EntryType::Regular | EntryType::Continuous => {
                    if end > whole.length {
                        return Err(io::ErrorKind::UnexpectedEof.into());
                    }
                    let extent = Extent { start: whole.start + entry.raw_file_position(), length: size };
                    stored.insert(path.clone(), extent);
                    Some(extent)
                }
                EntryType::Link => entry.link_name()?.and_then(|target| stored.get(&*target).copied()),
                EntryType::Symlink | EntryType::GNUSparse => None,
                _ => continue,
            };
            if path.components().any(|part| matches!(part, Component::Normal(name) if folder::is_hidden(name))) {
                continue;
            }
            let name = format!("{prefix}{}", path.to_string_lossy().trim_start_matches("./"));
            let extension = kinds::extension(&path);
            match (kinds::kind_of(&path, || Some(&mut entry)), extent) {
                (Kind::Image, _) => self.members.push(Member { name: name.into(), extent }),
                // Not through links, of which a small archive could have millions to one large one.
                (Kind::Container(Container::Tar), Some(inner)) if extension == "tar" && !entry_type.is_hard_link() => {
                    self.add(file, inner, &format!("{name}/"), nesting + 1)?;
                }
                (Kind::Container(_) | Kind::Unread, _) => {
                    self.unread.insert(format!(".{extension}"));
                }
                (Kind::Other, Some(class)) if extension == "cls" && class.length <= MAX_CLASS_BYTES => {
                    self.classes.insert(sample_of(&name).into(), class);
                }
                (Kind::Other, _) => {}
            }
        }
        self.lacks_end_marker |= !has_end_marker(file, whole, end);
        Ok(())
    }
}

impl Source for Shard {
    fn len(&self) -> usize {
        self.members.len()
    }

    fn name(&self, index: usize) -> String {
        format!("/{}", self.members[index].name)
    }

    fn member(&self, index: usize) -> Option<&str> {
        Some(&self.members[index].name)
    }

    fn load(&self, index: usize, format: PixelFormat) -> Result<Image> {
        let extent = self.members[index].extent.ok_or_else(|| Error::input("it is a link or a sparse file"))?;
        decode::bytes(&self.place.read(extent)?, format)
    }

    fn labels(&self) -> Result<Option<Vec<i64>>> {
        let Some(classes) = &self.classes else { return Ok(None) };
        let number = |text: Vec<u8>| str::from_utf8(&text).ok()?.trim().parse().ok();
        classes.iter().map(|class| self.place.read(*class).map(number)).collect()
    }

    fn stored_size(&self, index: usize) -> u64 {
        self.members[index].extent.map_or(0, |extent| extent.length)
    }

    fn excerpt(&self, index: usize) -> Vec<u8> {
        self.members[index].extent.map(|extent| self.place.excerpt(extent)).unwrap_or_default()
    }
}
