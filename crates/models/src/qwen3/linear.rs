//! The one linear layer, for every weight format.

use std::fmt;
use std::str::FromStr;

use candle_core::Tensor;
use sconce_runtime::ops::{Epilogue, Format, Matrix, RmsNorm, Site};
use sconce_runtime::{Error, Precision, Result};

use super::adapter::Update;
use super::checkpoint::Unread;

/// A narrower form for the blocks' weights, made while loading. Activations are never quantised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantisation {
    /// bitsandbytes' 4-bit NormalFloat, with a scale for every 64 weights.
    Nf4,
    /// The weights of LLM.int8: a byte each, with a scale for every row.
    Int8,
}

impl Quantisation {
    fn format(self) -> Format {
        match self {
            Self::Nf4 => Format::Nf4,
            Self::Int8 => Format::Int8,
        }
    }
}

impl fmt::Display for Quantisation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.format().fmt(f)
    }
}

impl FromStr for Quantisation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = [Self::Nf4, Self::Int8].into_iter().find(|known| known.to_string() == text);
        known.ok_or_else(|| Error::input(format!("unknown quantisation `{text}`: use nf4 or int8")))
    }
}

/// One or more of a checkpoint's layers that read the same input.
#[derive(Clone)]
pub(super) struct Linear {
    pub(super) site: Site,
    /// Empty until it is loaded, as `unread` is afterwards.
    pub(super) parts: Vec<Matrix>,
    unread: Vec<Unread>,
    /// What loading makes of them.
    quantisation: Option<Quantisation>,
    pub(super) update: Option<Update>,
}

impl Linear {
    pub(super) fn new(site: Site, unread: Vec<Unread>, quantisation: Option<Quantisation>) -> Result<Self> {
        if let Some((asked, part)) = quantisation.zip(unread.iter().find(|part| part.format.precision().is_none())) {
            let error =
                Error::input(format!("cannot quantise {} to {asked}: it is {} already", site.path(), part.format));
            return Err(error.advise("Load it as it is, or start from unquantised weights"));
        }
        Ok(Self { site, parts: Vec::new(), unread, quantisation, update: None })
    }

    /// The memory that it will take once loaded.
    pub(super) fn bytes(&self) -> usize {
        let format_of = |part: &Unread| self.quantisation.map_or(part.format, Quantisation::format);
        let weights = self.unread.iter().map(|part| self.site.placed_bytes(format_of(part), part.shape));
        weights.chain(self.update.iter().map(Update::bytes)).sum()
    }

    /// One of its parts on the host, quantised if that was asked for.
    pub(super) fn read(&self, part: usize) -> Result<Matrix> {
        let stored = self.unread[part].read()?;
        match self.quantisation {
            Some(quantisation) => self.site.quantise(&stored, quantisation.format()),
            None => Ok(stored),
        }
    }

    /// Puts it on the device.
    pub(super) fn load(&mut self) -> Result<()> {
        let parts = (0..self.unread.len()).map(|part| self.read(part)).collect::<Result<_>>()?;
        self.load_as(self.site.place(parts)?)
    }

    /// The same, where its `parts` have been read and placed.
    pub(super) fn load_as(&mut self, parts: Vec<Matrix>) -> Result<()> {
        self.parts = parts;
        self.unread.clear();
        if let Some(Update { down, up }) = self.update.take() {
            self.update = Some(Update { down: self.site.place(down)?, up: self.site.place(up)? });
        }
        Ok(())
    }

    pub(super) fn precision(&self) -> Precision {
        self.site.precision()
    }

    pub(super) fn forward(&self, x: &Tensor, norm: Option<RmsNorm>, epilogue: Epilogue) -> Result<Tensor> {
        let site = &self.site;
        let Some(Update { down, up }) = &self.update else { return site.project(x, norm, &self.parts, epilogue) };
        let ranks = site.project(x, norm, down, Epilogue::For(site.precision()))?;
        // A gate and the rounding come after the update.
        let in_f32 = if let Epilogue::AddedTo(_) = epilogue { epilogue } else { Epilogue::For(Precision::F32) };
        let base = site.project(x, norm, &self.parts, in_f32)?;
        let sum = site.project(&ranks, None, up, Epilogue::AddedTo(&base))?;
        match epilogue {
            Epilogue::For(consumer) => site.cast(&sum, site.output_for(consumer)),
            Epilogue::GatedFor(consumer) => site.swiglu(&sum, site.output_for(consumer)),
            Epilogue::AddedTo(_) => Ok(sum),
        }
    }
}
