//! The one linear layer, for every weight format.

use std::fmt;
use std::str::FromStr;

use candle_core::Tensor;
use sconce_runtime::ops::{Epilogue, Format, Matrix, RmsNorm, Site};
use sconce_runtime::{Error, Precision, Result};

use super::Checkpoint;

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
    pub(super) parts: Vec<Matrix>,
    /// What [`Self::load`] makes of the parts.
    quantisation: Option<Quantisation>,
}

impl Linear {
    /// Finds `modules`, each with its number of rows, without reading them.
    pub(super) fn open(
        site: Site,
        checkpoint: &Checkpoint,
        modules: &[(String, usize)],
        columns: usize,
        quantisation: Option<Quantisation>,
    ) -> Result<Self> {
        let open = |(module, rows): &(String, usize)| {
            let part = checkpoint.matrix(module, [*rows, columns])?;
            if let Some(asked) = quantisation.filter(|_| part.format().precision().is_none()) {
                let error =
                    Error::input(format!("cannot quantise {module} to {asked}: it is {} already", part.format()));
                return Err(error.advise("Load it as it is, or start from unquantised weights"));
            }
            Ok(part)
        };
        Ok(Self { site, parts: modules.iter().map(open).collect::<Result<_>>()?, quantisation })
    }

    /// The memory that it takes once loaded.
    pub(super) fn bytes(&self) -> usize {
        self.parts
            .iter()
            .map(|part| self.quantisation.map_or(part.format(), Quantisation::format).bytes(part.shape()))
            .sum()
    }

    /// Quantises it if that was asked for, and puts it on the device.
    pub(super) fn load(&mut self) -> Result<()> {
        let mut parts = std::mem::take(&mut self.parts);
        if let Some(quantisation) = self.quantisation.take() {
            parts = parts.iter().map(|part| self.site.quantise(part, quantisation.format())).collect::<Result<_>>()?;
        }
        self.parts = self.site.place(parts)?;
        Ok(())
    }

    pub(super) fn precision(&self) -> Precision {
        self.site.precision()
    }

    pub(super) fn forward(&self, x: &Tensor, norm: Option<RmsNorm>, epilogue: Epilogue) -> Result<Tensor> {
        self.site.project(x, norm, &self.parts, epilogue)
    }
}
