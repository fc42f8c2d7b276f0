//! Decoded images in a NumPy array. `.npy` and stored `.npz` are read in place; deflated `.npz` is unpacked once.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;
use std::sync::Arc;

use sconce_runtime::{Error, Result};
use zip::{CompressionMethod, ZipArchive};

use super::scratch::Scratch;
use super::storage::{Extent, Place};
use super::{Contents, Source};
use crate::data::Image;
use sconce_formats::npy::{Element, Header};

const SHAPES: &str = "Images are shaped [N, H, W, C], [N, C, H, W], [N, H, W] or [H, W, C], with 1, 3 or 4 channels";
const VALUES: &str = "Save the images as uint8, or as float32 or float64 between 0 and 1";

/// Names that pick the images when an archive has several arrays that could be.
const USUAL_NAMES: [&str; 2] = ["arr_0", "images"];

/// How an array's axes map to images.
#[derive(Clone, Copy)]
struct Layout {
    images: usize,
    height: usize,
    width: usize,
    channels: usize,
    channels_first: bool,
}

impl Layout {
    fn of(shape: &[usize]) -> Option<Self> {
        let (images, height, width, channels, channels_first) = match *shape {
            [images, height, width, channels @ (1 | 3 | 4)] => (images, height, width, channels, false),
            [images, channels @ (1 | 3 | 4), height, width] => (images, height, width, channels, true),
            [height, width, channels @ (1 | 3 | 4)] => (1, height, width, channels, false),
            [images, height, width] => (images, height, width, 1, false),
            _ => return None,
        };
        Some(Self { images, height, width, channels, channels_first })
    }

    fn to_rgb(self, values: Vec<u8>) -> Vec<u8> {
        if self.channels == 3 && !self.channels_first {
            return values;
        }
        let pixels = self.height * self.width;
        let (pixel_step, channel_step) = if self.channels_first { (1, pixels) } else { (self.channels, 1) };
        let offsets = if self.channels == 1 { [0; 3] } else { [0, channel_step, 2 * channel_step] };
        (0..pixels).flat_map(|pixel| offsets.map(|offset| values[pixel * pixel_step + offset])).collect()
    }
}

struct Array {
    layout: Layout,
    element: Element,
    place: Place,
    /// Where the values start in `place`.
    start: u64,
}

pub(super) fn open_npy(path: &Path) -> Result<Contents> {
    let mut file = File::open(path).map_err(Error::input)?;
    let header = Header::read(&mut file)?;
    let Some(layout) = Layout::of(&header.shape) else {
        return Ok(Contents::Other(format!("the array has shape {:?}. {SHAPES}", header.shape)));
    };
    let element = check(&header, layout, file.metadata().map_err(Error::input)?.len())?;
    Array { layout, element, place: Place::File(path.to_owned()), start: header.data_start }.into_contents()
}

pub(super) fn open_npz(path: &Path, scratch: &Arc<Scratch>, remarks: &mut Vec<String>) -> Result<Contents> {
    let mut archive = ZipArchive::new(BufReader::new(File::open(path).map_err(Error::input)?)).map_err(Error::input)?;
    let (mut candidates, mut others) = (Vec::new(), Vec::new());
    for index in 0..archive.len() {
        let mut member = archive.by_index(index).map_err(Error::input)?;
        let Some(name) = member.name().map_err(Error::input)?.strip_suffix(".npy").map(str::to_owned) else { continue };
        let shape = Header::read(&mut member).map_err(|error| error.within(&name))?.shape;
        match Layout::of(&shape) {
            Some(layout) => candidates.push((name, index, layout)),
            None => others.push(format!("{name} {shape:?}")),
        }
    }
    let usual = candidates.iter().find(|(name, ..)| USUAL_NAMES.contains(&name.as_str()));
    let &(ref name, index, layout) = match (usual, candidates.as_slice()) {
        (Some(chosen), _) | (None, [chosen]) => chosen,
        (None, []) => return Ok(Contents::Other(format!("the arrays are {{{}}}. {SHAPES}", others.join(", ")))),
        (None, several) => {
            let names: Vec<&str> = several.iter().map(|(name, ..)| name.as_str()).collect();
            return Err(Error::input(format!("several arrays could be the images: {}", names.join(", ")))
                .advise("Name the right one `arr_0` or `images`"));
        }
    };
    let unread: Vec<&str> = candidates.iter().map(|(other, ..)| other.as_str()).filter(|other| other != name).collect();
    if !unread.is_empty() {
        remarks.push(format!("the array `{name}` is read, and not `{}`", unread.join("`, `")));
    }
    let mut member = archive.by_index(index).map_err(Error::input)?;
    let header = Header::read(&mut member)?;
    let element = check(&header, layout, member.size())?;
    let (place, start) = match member.data_start().filter(|_| member.compression() == CompressionMethod::Stored) {
        Some(start) => (Place::File(path.to_owned()), start + header.data_start),
        None => {
            let values = scratch.append(member)?;
            header.data_bytes(element, header.data_start + values.length)?;
            (Place::Scratch(Arc::clone(scratch)), values.start)
        }
    };
    Array { layout, element, place, start }.into_contents()
}

/// The type of the values, if an array that is shaped as images can be read as such.
fn check(header: &Header, layout: Layout, file_bytes: u64) -> Result<Element> {
    let element = header
        .element()
        .ok_or_else(|| Error::input(format!("its values are of type {}", header.descr)).advise(VALUES))?;
    if header.fortran_order {
        return Err(Error::input("the array is in Fortran order").advise("Save numpy.ascontiguousarray(images)"));
    }
    if header.shape.len() == 3 && layout.images == 3 {
        return Err(Error::input(format!("shape {:?} could be one colour image or three grey ones", header.shape))
            .advise("Save it with four axes"));
    }
    Image::check_size(layout.width, layout.height)?;
    header.data_bytes(element, file_bytes)?;
    Ok(element)
}

impl Array {
    fn extent(&self, index: usize) -> Extent {
        let Layout { height, width, channels, .. } = self.layout;
        let length = (height * width * channels * self.element.bytes()) as u64;
        Extent { start: self.start + index as u64 * length, length }
    }

    fn into_contents(self) -> Result<Contents> {
        // Floats on another scale are a mistake in the whole array, and should not pass as damaged images.
        if self.layout.images > 0 {
            self.load(0)?;
        }
        Ok(Contents::Images(Box::new(self)))
    }
}

fn to_level(value: f32) -> Result<u8> {
    let level = (value * 255.0).round();
    if !(0.0..=255.0).contains(&level) {
        return Err(Error::input(format!("it holds the value {value}")).advise(VALUES));
    }
    Ok(level as u8)
}

impl Source for Array {
    fn len(&self) -> usize {
        self.layout.images
    }

    fn name(&self, index: usize) -> String {
        format!("[{index}]")
    }

    fn load(&self, index: usize) -> Result<Image> {
        let bytes = self.place.read(self.extent(index))?;
        let values = match self.element {
            Element::U8 => bytes,
            float => float.to_f32(&bytes).into_iter().map(to_level).collect::<Result<_>>()?,
        };
        Image::new(self.layout.width, self.layout.height, self.layout.to_rgb(values))
    }

    fn stored_size(&self, index: usize) -> u64 {
        self.extent(index).length
    }

    fn excerpt(&self, index: usize) -> Vec<u8> {
        self.place.excerpt(self.extent(index))
    }
}
