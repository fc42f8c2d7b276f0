//! RAE's `stat.pt`, both ways: a `mean` and a `var` of `[width, rows, columns]`, either of which may be `None`.

use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use sconce_runtime::weights::{WeightFile, write_torch};
use sconce_runtime::{Error, Result};

use super::Blueprint;
use crate::vision::latents::NAMES;
use crate::vision::{Architecture, Autoencoder};

const KEYS: [&str; 2] = ["mean", "var"];

/// Statistics that are not beside the encoder, as they are in a checkpoint.
#[derive(Clone, Debug)]
pub(super) enum Stored {
    File(PathBuf),
    /// The mean and the variance, as `[patches, width]`.
    Read([Tensor; 2]),
}

/// The statistics that `blueprint` calls for, under our names and as `[patches, width]`.
pub(super) fn read(blueprint: &Blueprint) -> Result<Vec<(&'static str, Tensor)>> {
    let architecture = &blueprint.architecture;
    let Some(epsilon) = architecture.latent_epsilon() else { return Ok(Vec::new()) };
    let (file, keys) = match (&blueprint.latent_statistics, &blueprint.encoder) {
        (Some(Stored::Read(values)), _) => return Ok(NAMES.into_iter().zip(values.clone()).collect()),
        (Some(Stored::File(path)), _) => {
            (WeightFile::open(path).map_err(|error| error.within("the latent statistics"))?, KEYS.map(String::from))
        }
        (None, Some(checkpoint)) => (checkpoint.clone(), NAMES.map(|name| format!("model.{name}"))),
        (None, None) => return Err(Error::input("the architecture has latent statistics, and no file holds them")),
    };
    let refuse = |problem: String| Error::reading(file.path(), problem);
    if keys.iter().all(|key| file.info(key).is_none()) {
        return Err(refuse(format!("it holds no latent statistics: neither `{}` nor `{}`", keys[0], keys[1])));
    }
    let read = |key: &str, absent: f32, is_usable: &dyn Fn(f32) -> bool| {
        let values = match file.info(key) {
            Some(_) => file.load(key, &Device::Cpu)?.to_dtype(DType::F32)?,
            None => Tensor::full(absent, (architecture.encoder.stack.width, 1, 1), &Device::Cpu)?,
        };
        let values = by_patch(&values, architecture).map_err(|error| refuse(format!("`{key}` {error}")))?;
        match values
            .flatten_all()?
            .to_vec1::<f32>()?
            .into_iter()
            .find(|value| !(value.is_finite() && is_usable(*value)))
        {
            Some(value) => Err(refuse(format!("`{key}` holds {value}, which no latent can be normalised by"))),
            None => Ok(values),
        }
    };
    let [mean, variance] =
        [read(&keys[0], 0.0, &|_| true)?, read(&keys[1], 1.0, &|value| value + epsilon as f32 > 0.0)?];
    Ok(NAMES.into_iter().zip([mean, variance]).collect())
}

/// From a figure for each value or each channel of a latent, with or without a batch axis.
pub(super) fn by_patch(values: &Tensor, architecture: &Architecture) -> Result<Tensor> {
    let (width, [down, across], patches) =
        (architecture.encoder.stack.width, architecture.grid(), architecture.patches());
    let is = |shape: &[usize]| values.dims().strip_suffix(shape).is_some_and(|batch| matches!(batch, [] | [1]));
    if is(&[width, down, across]) || is(&[width, 1, 1]) {
        Ok(values.reshape((width, ()))?.t()?.broadcast_as((patches, width))?.force_contiguous()?)
    } else if is(&[patches, width]) {
        Ok(values.reshape((patches, width))?)
    } else {
        let found = values.dims();
        Err(Error::input(format!("has shape {found:?}, and this model's latents are [{width}, {down}, {across}]")))
    }
}

/// The reverse of [`by_patch`].
pub(super) fn by_channel(values: &Tensor, architecture: &Architecture) -> Result<Tensor> {
    let (width, [down, across]) = (architecture.encoder.stack.width, architecture.grid());
    Ok(values.reshape((down * across, width))?.t()?.reshape((width, down, across))?)
}

impl Autoencoder {
    /// Writes a mean and a variance of `[patches, width]` as RAE's `stat.pt`.
    #[doc(hidden)]
    pub fn write_latent_statistics(&self, path: &Path, statistics: [&Tensor; 2]) -> Result<()> {
        let entry = |(key, values): (&str, &Tensor)| Ok((key.into(), by_channel(values, self.architecture())?));
        write_torch(path, &KEYS.into_iter().zip(statistics).map(entry).collect::<Result<Vec<_>>>()?)
    }
}
