//! Tells formats apart by content, because extensions such as `.bin`, `.pt` and `.ckpt` say nothing.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde::{Serialize, Serializer};

use super::view::Buffer;
use super::{Contents, safetensors, sharded, shards, torch};
use crate::{Error, Result};

/// How a weight file is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A JSON header followed by raw tensors. Displayed as `safetensors`.
    Safetensors,
    /// What `torch.save` writes from PyTorch 1.6 on. Displayed as `pytorch-zip`.
    TorchZip,
    /// What `torch.save` wrote before. Displayed as `pytorch-legacy`.
    TorchLegacy,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Safetensors => "safetensors",
            Self::TorchZip => "pytorch-zip",
            Self::TorchLegacy => "pytorch-legacy",
        })
    }
}

impl Serialize for Format {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Reads a weight file or a shard index.
pub(super) fn read(path: &Path) -> Result<Contents> {
    let file = Buffer::map(path)?;
    if recognise(&file).is_none() && as_text(&file).starts_with(b"{") {
        return shards::read(path);
    }
    read_single(path, &file)
}

/// Reads a file that holds its tensors itself.
pub(super) fn read_single(path: &Path, file: &Arc<Buffer>) -> Result<Contents> {
    read_whole(path, file).map_err(|cause| Error::reading(path, cause))
}

fn read_whole(path: &Path, file: &Arc<Buffer>) -> Result<Contents> {
    sharded::check_path(path)?;
    let contents = match recognise(file) {
        Some(Format::Safetensors) => safetensors::read(file),
        Some(Format::TorchZip) => torch::read_zip(file),
        Some(Format::TorchLegacy) => torch::read_legacy(file),
        None => Err(Error::input(what_it_is_instead(file))),
    }?;
    sharded::check_contents(path, &contents)?;
    Ok(contents)
}

fn recognise(bytes: &[u8]) -> Option<Format> {
    match bytes {
        // The high bytes of the header's length tell it from text and from a pickle that happen to have a brace here.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Some(Format::Safetensors),
        [b'P', b'K', 3, 4, ..] => Some(Format::TorchZip),
        [0x80, 2..=5, ..] => Some(Format::TorchLegacy),
        [_, _, _, _, _, _, _, _, b'{', b'"', ..] if !as_text(bytes).starts_with(b"{") => Some(Format::Safetensors),
        _ => None,
    }
}

/// Skips the byte-order mark and blank space that text may begin with.
pub(super) fn as_text(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes).trim_ascii_start()
}

pub(super) fn what_it_is_instead(bytes: &[u8]) -> &'static str {
    match as_text(bytes) {
        [] => "it is empty. Download or copy it again",
        text if text.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository"
        }
        [b'<', ..] => "it is a web page (HTML), not the weights. Download it again from the direct link to the file",
        [b'G', b'G', b'U', b'F', ..] => "it is a GGUF file, where a safetensors or PyTorch file is needed",
        [0x1f, 0x8b, ..] => "it is compressed with gzip. Unpack it first",
        _ => "it is not a safetensors file, a PyTorch file or a shard index, or its beginning is damaged",
    }
}
