//! Telling what a file is, by its name or failing that by its start.

use std::io::Read;
use std::path::Path;

use crate::data::decode;

const IMAGES: [&str; 9] = ["jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff"];

/// These cannot be decoded. They count as images so that each is reported and does not just vanish.
const UNREAD_IMAGES: [&str; 5] = ["gif", "heic", "heif", "avif", "jxl"];

/// Images of both sorts that release 0.1.0 passed over, and that its runs therefore resume without.
const LATER_IMAGES: &[&str] = &[
    "ppm", "pgm", "pbm", "pnm", "pam", "btf", "tf8", "dcm", "dicom", "jp2", "j2k", "jpx", "jxr", "tga", "qoi", "pcx",
    "fits", "sgi", "ras", "hif",
];

/// Raw files, depth maps and editors' files usually lie beside a JPEG or PNG, so they are not counted as damaged images.
/// Many raw files start as TIFF does, but would decode to a thumbnail or to sensor data.
const COMPANIONS: &[&str] = &[
    "arw", "cr2", "cr3", "dng", "nef", "nrw", "orf", "pef", "raf", "raw", "rw2", "sr2", "srw", "exr", "hdr", "pfm",
    "psd", "xcf", "dds",
];

/// Archives, databases, volumes, drawings, films and unfinished downloads.
const MAY_HOLD_IMAGES: &[&str] = &[
    "zip",
    "7z",
    "rar",
    "gz",
    "bz2",
    "xz",
    "zst",
    "h5",
    "hdf5",
    "mdb",
    "lmdb",
    "tfrecord",
    "tfrecords",
    "rec",
    "mds",
    "beton",
    "lance",
    "mat",
    "pkl",
    "nii",
    "nrrd",
    "mha",
    "czi",
    "nd2",
    "svg",
    "ico",
    "eps",
    "pdf",
    "mp4",
    "mov",
    "avi",
    "mkv",
    "webm",
    "part",
    "incomplete",
    "crdownload",
];

/// A kind of file that holds many images.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::data) enum Container {
    Tar,
    Parquet,
    Arrow,
    Npy,
    Npz,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Image,
    Container(Container),
    /// It may hold pictures, and is not read.
    Unread,
    /// Labels, captions and the like.
    Other,
}

/// The extension in lower case, or nothing.
pub(super) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

/// `contents` is asked for only if the name does not tell, and is `None` if the file cannot be opened.
pub(super) fn kind_of<R: Read>(path: &Path, contents: impl FnOnce() -> Option<R>) -> Kind {
    let extension = extension(path);
    let extension = extension.as_str();
    if let Some(container) = container(path, extension) {
        return Kind::Container(container);
    }
    if IMAGES.contains(&extension) || UNREAD_IMAGES.contains(&extension) || LATER_IMAGES.contains(&extension) {
        return Kind::Image;
    }
    if COMPANIONS.contains(&extension) {
        return Kind::Unread;
    }
    let mut head = Vec::new();
    if contents().is_none_or(|contents| contents.take(decode::SIGNATURE_BYTES).read_to_end(&mut head).is_err()) {
        return Kind::Unread;
    }
    if decode::format_of(&head).is_some() {
        return Kind::Image;
    }
    // TensorFlow's shards end in `.tfrecord-00000-of-00016`.
    let extension = extension.split('-').next().unwrap_or_default();
    if MAY_HOLD_IMAGES.contains(&extension) || decode::unread_format(&head).is_some() {
        return Kind::Unread;
    }
    Kind::Other
}

fn container(path: &Path, last_extension: &str) -> Option<Container> {
    match last_extension {
        "tar" | "tgz" => Some(Container::Tar),
        "gz" | "bz2" | "xz" | "zst" if extension(&path.with_extension("")) == "tar" => Some(Container::Tar),
        "parquet" | "parq" | "pq" => Some(Container::Parquet),
        "arrow" | "arrows" | "feather" => Some(Container::Arrow),
        "npy" => Some(Container::Npy),
        "npz" => Some(Container::Npz),
        _ => None,
    }
}

/// Whether release 0.1.0 counted the image of this name. It did not look into an archive inside another.
pub(in crate::data) fn first_release_counted(name: &str) -> bool {
    let is_nested = name.matches(".tar/").count() > 1;
    !is_nested && !name.contains(".arrow[") && !LATER_IMAGES.contains(&extension(Path::new(name)).as_str())
}
