//! Paths and text files as people write them: with a `~`, or saved by an editor or a shell on Windows.

use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// Replaces a leading `~` with the home folder, as a shell would have. Configs and quoted arguments keep theirs.
pub fn expand_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.components().chain(rest.components()).collect(),
        _ => path.to_owned(),
    }
}

/// Whether the name ends in `.yaml` or `.yml`, in any case.
pub fn is_yaml(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("yaml") || ending.eq_ignore_ascii_case("yml"))
}

/// Reads a file of UTF-8, with or without a byte-order mark, or of UTF-16 with one. Every line end becomes `\n`, as in
/// Python, so a text or a template gives the same tokens wherever it was saved.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|cause| Error::reading(path, cause))?;
    decode(&bytes).map_err(|why| Error::reading(path, why).advise("Save it as UTF-8 text"))
}

fn decode(bytes: &[u8]) -> Result<String, String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (units, odd) = bytes.as_chunks();
        let text: Option<String> = char::decode_utf16(units.iter().copied().map(unit)).map(Result::ok).collect();
        text.filter(|_| odd.is_empty()).ok_or("it begins as UTF-16 but is not valid UTF-16")
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).map(str::to_owned).map_err(|cause| {
            let line = rest[..cause.valid_up_to()].split(|&byte| byte == b'\n').count();
            format!("line {line} is not valid UTF-8")
        })?,
    };
    if text.contains('\0') {
        return Err("it has zero bytes, so it is binary, UTF-32, or UTF-16 without a byte-order mark".into());
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

/// Reads a JSON file as [`read_text`] does, and names a Git LFS pointer in its place.
pub fn read_json(path: &Path) -> Result<serde_json::Value> {
    let text = read_text(path)?;
    if text.starts_with("version https://git-lfs") {
        return Err(Error::reading(path, "it is a Git LFS pointer. Run `git lfs pull` in its repository"));
    }
    serde_json::from_str(&text).map_err(|cause| Error::reading(path, format!("it is not valid JSON: {cause}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_supported_encoding_gives_the_same_text() {
        let encodings: [&[u8]; 4] = [
            b"a\xc3\xa9\xf0\x9f\x95\xaf",
            b"\xef\xbb\xbfa\xc3\xa9\xf0\x9f\x95\xaf",
            b"\xff\xfea\0\xe9\0\x3d\xd8\x6f\xdd",
            b"\xfe\xff\0a\0\xe9\xd8\x3d\xdd\x6f",
        ];
        for bytes in encodings {
            assert_eq!(decode(bytes).unwrap(), "a\u{e9}\u{1f56f}");
        }
    }

    #[test]
    fn other_encodings_are_named() {
        let cases: [(&[u8], _); 5] = [
            (b"one\ncaf\xe9", "line 2"),
            (b"\xff\xfea", "not valid UTF-16"),
            (b"\xff\xfe\x3d\xd8", "not valid UTF-16"),
            (b"a\0b\0", "without a byte-order mark"),
            (b"\xff\xfe\0\0a\0\0\0", "UTF-32"),
        ];
        for (bytes, expected) in cases {
            assert!(decode(bytes).unwrap_err().contains(expected), "{bytes:?}");
        }
    }

    #[test]
    fn only_a_leading_tilde_on_its_own_is_expanded() {
        let home = std::env::home_dir().unwrap();
        assert_eq!(expand_home(Path::new("~")), home);
        assert_eq!(expand_home(Path::new("~/a/b")), home.join("a/b"));
        for unchanged in ["~other/a", "a/~", "/a"].map(Path::new) {
            assert_eq!(expand_home(unchanged), unchanged);
        }
    }
}
