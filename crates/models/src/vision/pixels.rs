//! The size of images, and what their pixels hold.

use std::fmt;
use std::str::FromStr;

use sconce_runtime::ops::MAX_CHANNELS;
use sconce_runtime::{Error, Result};
use serde::{Deserialize, Serialize};

/// The size of an image. As text it is `HEIGHTxWIDTH`, or one number for a square.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resolution {
    /// Rows.
    pub height: usize,
    /// Pixels in a row.
    pub width: usize,
}

impl Resolution {
    /// With two equal sides.
    pub fn square(side: usize) -> Self {
        Self { height: side, width: side }
    }

    /// The height, and then the width.
    pub fn sides(self) -> [usize; 2] {
        [self.height, self.width]
    }

    /// The number of pixels.
    pub fn area(self) -> usize {
        self.height.saturating_mul(self.width)
    }
}

impl From<[usize; 2]> for Resolution {
    fn from([height, width]: [usize; 2]) -> Self {
        Self { height, width }
    }
}

impl fmt::Display for Resolution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.height, self.width)
    }
}

impl FromStr for Resolution {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (height, width) = text.split_once(['x', 'X', '×']).unwrap_or((text, text));
        match [height, width].map(|side| side.trim().parse()) {
            [Ok(height), Ok(width)] => Ok(Self { height, width }),
            _ => Err(Error::input(format!("`{text}` is no size: write 256, or height and width as 192x256"))),
        }
    }
}

/// The stored values that stand for black and for white. Values outside it are clamped. As text it is `BLACK,WHITE`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "[f64; 2]", into = "[f64; 2]")]
pub struct Window([f64; 2]);

// Its ends are finite.
impl Eq for Window {}

impl Window {
    /// Fails unless `black` is below `white`, and both are finite as f32.
    pub fn new(black: f64, white: f64) -> Result<Self> {
        if (black as f32).is_finite() && (white as f32).is_finite() && black < white {
            return Ok(Self([black, white]));
        }
        Err(Error::input(format!("a window runs from a lower value to a higher one, not from {black} to {white}")))
    }

    /// A stored value on a scale of 0 to 1.
    pub fn to_unit(self, value: f32) -> f32 {
        let [black, white] = self.0;
        ((f64::from(value) - black) / (white - black)).clamp(0.0, 1.0) as f32
    }

    /// The reverse of [`Self::to_unit`].
    pub fn to_stored(self, unit: f32) -> f32 {
        let [black, white] = self.0;
        (black + f64::from(unit) * (white - black)) as f32
    }
}

impl TryFrom<[f64; 2]> for Window {
    type Error = Error;

    fn try_from([black, white]: [f64; 2]) -> Result<Self> {
        Self::new(black, white)
    }
}

impl From<Window> for [f64; 2] {
    fn from(window: Window) -> Self {
        window.0
    }
}

impl FromStr for Window {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once(',').map(|(black, white)| [black, white].map(|end| end.trim().parse())) {
            Some([Ok(black), Ok(white)]) => Self::new(black, white),
            _ => Err(Error::input(format!("`{text}` is no window: write black and white as 0,4095"))),
        }
    }
}

/// What packed pixels hold. They lie row by row, with the channels interleaved.
///
/// A value is one byte, or under a window a little-endian f32 from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PixelFormat {
    channels: usize,
    window: Option<Window>,
}

impl PixelFormat {
    /// Three channels of 8 bits.
    pub const RGB: Self = Self { channels: 3, window: None };

    /// With 1 to 16 channels.
    pub fn new(channels: usize, window: Option<Window>) -> Result<Self> {
        if !(1..=MAX_CHANNELS).contains(&channels) {
            return Err(Error::input(format!("an image has 1 to {MAX_CHANNELS} channels, not {channels}")));
        }
        Ok(Self { channels, window })
    }

    /// For a count that is checked elsewhere.
    pub(super) fn unchecked(channels: usize, window: Option<Window>) -> Self {
        Self { channels, window }
    }

    /// The values in a pixel.
    pub fn channels(self) -> usize {
        self.channels
    }

    /// What 0 and 1 stand for, if the values are floats.
    pub fn window(self) -> Option<Window> {
        self.window
    }

    /// The length of a pixel.
    pub fn bytes(self) -> usize {
        if self.window.is_some() { 4 * self.channels } else { self.channels }
    }

    /// The value of white: 255, or 1.
    pub fn white(self) -> f32 {
        if self.window.is_some() { 1.0 } else { 255.0 }
    }

    /// The values in `pixels`, from 0 to [`Self::white`].
    pub fn unpack(self, pixels: &[u8]) -> Vec<f32> {
        match self.window {
            Some(_) => pixels.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
            None => pixels.iter().copied().map(f32::from).collect(),
        }
    }

    /// The reverse of [`Self::unpack`]. It clamps, and truncates to 8 bits as RAE does.
    pub fn pack(self, values: &[f32]) -> Vec<u8> {
        match self.window {
            Some(_) => values.iter().flat_map(|value| value.clamp(0.0, 1.0).to_le_bytes()).collect(),
            None => values.iter().map(|value| *value as u8).collect(),
        }
    }
}

impl fmt::Display for PixelFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.channels, self.window) {
            (3, None) => f.write_str("RGB"),
            (channels, None) => write!(f, "{channels}-channel"),
            (channels, Some(_)) => write!(f, "{channels}-channel f32"),
        }
    }
}
