//! Builds the described layers from a weight file, and runs them.

use std::collections::HashMap;

use candle_core::{DType, Tensor};
use sconce_runtime::ops::{Axis, Reduction, Site, Slide};
use sconce_runtime::parameters::{Layout, Weights};
use sconce_runtime::weights::WeightFile;
use sconce_runtime::{Error, Precision, Result, Runtime};

use super::description::{Step, Window};
use crate::vision::files::critics::{find, load};
use crate::vision::layers::{Linear, Scheme};

const BATCH_NORM_EPSILON: f64 = 1e-3;

pub(super) enum Layer {
    /// With its batch normalisation folded in.
    Convolution(Linear, Window),
    Pool(Reduction, Window),
    Branches(Vec<Vec<Layer>>),
}

/// A batch of square grids.
#[derive(Clone)]
pub(super) struct Grids {
    /// A row for each cell, and a column for each channel.
    pub(super) cells: Tensor,
    pub(super) side: usize,
    /// Whether ReLU is still to be applied. Whatever reads them does that, which saves a pass.
    pub(super) rectify: bool,
}

impl Grids {
    fn slide(&self, site: &Site, reduction: Reduction, Window { kernel, stride, padded }: Window) -> Result<Self> {
        let axis = |kernel: usize| Axis::new(self.side, kernel, stride, if padded { kernel / 2 } else { 0 }, 1);
        let axes = [axis(kernel[0])?, axis(kernel[1])?];
        let cells = site.slide(&self.cells, Slide { axes, reduction, rectify: self.rectify })?;
        Ok(Self { cells, side: axes[0].output(), rectify: false })
    }
}

pub(super) fn run(layers: &[Layer], weights: &Weights, mut x: Grids) -> Result<Grids> {
    for layer in layers {
        x = match layer {
            Layer::Convolution(linear, window) => {
                let Grids { cells, side, .. } = x.slide(linear.site(), Reduction::Unfold, *window)?;
                Grids { cells: linear.forward(weights, &cells, Precision::F32)?, side, rectify: true }
            }
            Layer::Pool(reduction, window) => x.slide(weights.site(), *reduction, *window)?,
            Layer::Branches(branches) => {
                let outputs = branches.iter().map(|branch| run(branch, weights, x.clone()));
                join(weights.site(), &outputs.collect::<Result<Vec<_>>>()?)?
            }
        };
    }
    Ok(x)
}

/// The channels of `parts`, side by side. A second ReLU does no harm to a part that has had it.
fn join(site: &Site, parts: &[Grids]) -> Result<Grids> {
    let channels: usize = parts.iter().map(|part| part.cells.dims()[1]).sum();
    let cells = site.zeros((parts[0].cells.dim(0)?, channels), Precision::F32)?;
    let mut start = 0;
    for part in parts {
        site.copy_strided(&part.cells, &cells.narrow(1, start, part.cells.dim(1)?)?)?;
        start += part.cells.dim(1)?;
    }
    Ok(Grids { cells, side: parts[0].side, rectify: true })
}

pub(super) struct Builder<'a> {
    runtime: &'a Runtime,
    file: &'a WeightFile,
    layout: Layout,
    values: HashMap<String, Tensor>,
}

impl<'a> Builder<'a> {
    pub(super) fn new(runtime: &'a Runtime, file: &'a WeightFile) -> Self {
        Self { runtime, file, layout: Layout::default(), values: HashMap::new() }
    }

    /// The layers of `steps` on so many `channels`, and the channels that they end with.
    pub(super) fn chain(&mut self, prefix: &str, steps: &[Step], mut channels: usize) -> Result<(Vec<Layer>, usize)> {
        let mut layers = Vec::new();
        for step in steps {
            layers.push(match *step {
                Step::Convolution(name, window) => {
                    let (linear, outputs) = self.convolution(&format!("{prefix}{name}"), window, channels)?;
                    channels = outputs;
                    Layer::Convolution(linear, window)
                }
                Step::Pool(reduction, window) => Layer::Pool(reduction, window),
                Step::Branches(name, branches) => {
                    let built = branches.iter().map(|steps| self.chain(&format!("{prefix}{name}"), steps, channels));
                    let (branches, widths): (_, Vec<usize>) = built.collect::<Result<_>>()?;
                    channels = widths.iter().sum();
                    Layer::Branches(branches)
                }
            });
        }
        Ok((layers, channels))
    }

    fn convolution(&mut self, name: &str, Window { kernel, .. }: Window, inputs: usize) -> Result<(Linear, usize)> {
        let info = |part: &str| find(self.file, &[format!("{name}.{part}")], "Inception");
        let outputs = info("conv.weight")?.shape.first().copied().unwrap_or(0);
        let read =
            |part: &str, shape: &[usize]| Ok::<_, Error>(load(self.file, info(part)?, shape)?.to_dtype(DType::F64)?);
        let vector = |part: &str| read(part, &[outputs]);
        let scale = (vector("bn.weight")? / (vector("bn.running_var")? + BATCH_NORM_EPSILON)?.sqrt()?)?;
        let bias = (vector("bn.bias")? - (vector("bn.running_mean")? * &scale)?)?;
        let by_tap = read("conv.weight", &[outputs, inputs, kernel[0], kernel[1]])?.permute((0, 2, 3, 1))?;
        let weight = by_tap.reshape((outputs, ()))?.broadcast_mul(&scale.unsqueeze(1)?)?;

        let site = self.runtime.site(&format!("inception.{name}")).pinned();
        let row = weight.dim(1)?;
        for (part, values) in [("weight", weight), ("bias", bias)] {
            self.values.insert(format!("{}.{part}", site.path()), values.to_dtype(DType::F32)?);
        }
        Ok((Linear::new(site, &mut self.layout, row, outputs, Scheme::FanIn), outputs))
    }

    pub(super) fn finish(mut self) -> Result<Weights> {
        Weights::without_copies(self.runtime.unlisted_site("weights"), self.layout, |spec| {
            self.values.remove(&spec.name).ok_or_else(|| Error::failed(format!("{} was not read", spec.name)))
        })
    }
}
