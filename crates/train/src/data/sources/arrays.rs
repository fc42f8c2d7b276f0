//! Decoded images in a NumPy array. `.npy` and stored `.npz` are read in place; deflated `.npz` is unpacked once.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;
use std::sync::Arc;

use sconce_models::vision::{PixelFormat, Resolution};
use sconce_runtime::ops::MAX_CHANNELS;
use sconce_runtime::{Error, Result};
use zip::{CompressionMethod, ZipArchive};

use super::scratch::Scratch;
use super::storage::{Extent, Place};
use super::{Contents, Source};
use crate::data::Image;
use crate::data::decode::Raster;
use sconce_formats::npy::{Element, Header};

const SHAPES: &str = "Images are shaped [N, H, W, C], [N, C, H, W], [N, H, W] or [H, W, C], with up to 16 channels";
const VALUES: &str = "Save the images as uint8, or as float32 or float64 between 0 and 1, or give the model a window";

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
            [images, height, width, channels @ 2..=MAX_CHANNELS] => (images, height, width, channels, false),
            [images, channels @ 2..=MAX_CHANNELS, height, width] => (images, height, width, channels, true),
            [height, width, channels @ (1 | 3 | 4)] => (1, height, width, channels, false),
            [images, height, width] => (images, height, width, 1, false),
            _ => return None,
        };
        Some(Self { images, height, width, channels, channels_first })
    }

    /// Whether it has as many channels as a photo.
    fn is_usual(self) -> bool {
        matches!(self.channels, 1 | 3 | 4)
    }

    /// The other reading of the axes, if only that has the `wanted` channels.
    fn fitted(self, wanted: usize) -> Self {
        let Self { height, width, channels, .. } = self;
        match self.channels_first {
            _ if channels == wanted || wanted <= 3 && self.is_usual() || channels == 1 => self,
            false if height == wanted => {
                Self { channels: height, height: width, width: channels, channels_first: true, ..self }
            }
            true if width == wanted => {
                Self { height: channels, width: height, channels: width, channels_first: false, ..self }
            }
            _ => self,
        }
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
    Ok(Contents::Images(Box::new(Array {
        layout,
        element,
        place: Place::File(path.to_owned()),
        start: header.data_start,
    })))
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
    if candidates.iter().any(|(.., layout)| layout.is_usual()) {
        candidates.retain(|(name, _, layout)| layout.is_usual() || USUAL_NAMES.contains(&name.as_str()));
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
    Ok(Contents::Images(Box::new(Array { layout, element, place, start })))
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
}

fn to_level(value: f32) -> Result<f32> {
    let level = (value * 255.0).round();
    if !(0.0..=255.0).contains(&level) {
        return Err(Error::input(format!("it holds the value {value}")).advise(VALUES));
    }
    Ok(level)
}

impl Source for Array {
    fn len(&self) -> usize {
        self.layout.images
    }

    fn name(&self, index: usize) -> String {
        format!("[{index}]")
    }

    fn load(&self, index: usize, format: PixelFormat) -> Result<Image> {
        let bytes = self.place.read(self.extent(index))?;
        let Layout { height, width, channels, channels_first, .. } = self.layout.fitted(format.channels());
        let size = Resolution { height, width };
        if self.element == Element::U8 && format.window().is_none() && channels == format.channels() && !channels_first
        {
            return Image::with_format(size, format, bytes);
        }
        let mut values = self.element.to_f32(&bytes);
        if format.window().is_none() && self.element != Element::U8 {
            if !self.element.is_float() {
                return Err(Error::input("its values are 16-bit integers").advise(VALUES));
            }
            values = values.into_iter().map(to_level).collect::<Result<_>>()?;
        }
        let raster = Raster { size, channels, values, is_8_bit: true };
        if channels_first { raster.interleaved() } else { raster }.into_image(format)
    }

    /// Another scale or number of channels is a mistake in the whole array, and should not pass as damaged images.
    fn check(&self, format: PixelFormat) -> Result<()> {
        self.load(0, format).map(drop)
    }

    fn stored_size(&self, index: usize) -> u64 {
        self.extent(index).length
    }

    fn excerpt(&self, index: usize) -> Vec<u8> {
        self.place.excerpt(self.extent(index))
    }
}
