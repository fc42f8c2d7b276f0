//! The weight files of the networks that judge pictures.

use std::path::Path;

use candle_core::{DType, Device, Tensor};
use sconce_runtime::weights::{TensorInfo, WeightFile};
use sconce_runtime::{Error, Result};

use crate::source::{Hub, ModelSource};
use sconce_formats::text::expand_home;

/// Where torchvision has the convolutions of each of VGG16's stages.
const VGG16: [&[usize]; 5] = [&[0, 2], &[5, 7], &[10, 12, 14], &[17, 19, 21], &[24, 26, 28]];

/// A weight file, a model's folder, or a Hub id.
pub(in crate::vision) fn open(name: &str, hub: &Hub) -> Result<WeightFile> {
    let path = expand_home(Path::new(name));
    let is_weights =
        path.extension().is_some_and(|end| ["pth", "pt", "bin", "safetensors"].iter().any(|known| end == *known));
    if path.is_file() || is_weights { WeightFile::open(path) } else { ModelSource::resolve(name, hub)?.weights() }
}

/// The tensor whose name is one of `names`, after any prefix.
pub(in crate::vision) fn find<'a>(file: &'a WeightFile, names: &[String], what: &str) -> Result<&'a TensorInfo> {
    let is = |tensor: &TensorInfo, name: &String| {
        tensor.name.strip_suffix(name).is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'))
    };
    let found = file.tensors().iter().find(|tensor| names.iter().any(|name| is(tensor, name)));
    found.ok_or_else(|| Error::reading(file.path(), format!("it does not hold {what}: {} is missing", names[0])))
}

pub(in crate::vision) fn load(file: &WeightFile, tensor: &TensorInfo, shape: &[usize]) -> Result<Tensor> {
    if tensor.shape != shape || shape.contains(&0) {
        return Err(Error::reading(
            file.path(),
            format!("{} has shape {:?}, not {shape:?}", tensor.name, tensor.shape),
        ));
    }
    Ok(file.load(&tensor.name, &Device::Cpu)?.to_dtype(DType::F32)?)
}

/// One stage of LPIPS, on the host.
pub(in crate::vision) struct LpipsStage {
    /// Each convolution's weight as `[outputs, tap * inputs]`, and its bias.
    pub(in crate::vision) convolutions: Vec<[Tensor; 2]>,
    /// A factor for each of the last one's outputs.
    pub(in crate::vision) head: Tensor,
}

/// Reads VGG16 under torchvision's, timm's or LPIPS's own names, and LPIPS's heads. The widths are the file's.
pub(in crate::vision) fn read_lpips(vgg: &str, heads: &str, hub: &Hub) -> Result<Vec<LpipsStage>> {
    let (heads, vgg, mut width) = (open(heads, hub)?, open(vgg, hub)?, 3);
    let read_stage = |(stage, layers): (usize, &[usize])| {
        let read_layer = |layer: &usize| {
            let [weight, bias] = ["weight", "bias"].map(|part| {
                find(&vgg, &[format!("features.{layer}.{part}"), format!("slice{}.{layer}.{part}", stage + 1)], "VGG16")
            });
            let (weight, inputs) = (weight?, width);
            width = weight.shape.first().copied().unwrap_or(0);
            let by_tap = load(&vgg, weight, &[width, inputs, 3, 3])?.permute((0, 2, 3, 1))?.reshape((width, ()))?;
            Ok([by_tap, load(&vgg, bias?, &[width])?])
        };
        let convolutions = layers.iter().map(read_layer).collect::<Result<_>>()?;
        // The layer is the first of its module if LPIPS was built without dropout.
        let head = find(&heads, &[1, 0].map(|layer| format!("lin{stage}.model.{layer}.weight")), "LPIPS's heads")?;
        Ok(LpipsStage { convolutions, head: load(&heads, head, &[1, width, 1, 1])?.flatten_all()? })
    };
    VGG16.into_iter().enumerate().map(read_stage).collect()
}
