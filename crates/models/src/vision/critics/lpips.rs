//! LPIPS: the distance between VGG16's features of two pictures.

use std::collections::HashMap;

use candle_core::{Device, Tensor};
use sconce_runtime::ops::{FeatureDistance, Fold, Sink, Site, Tiling, Window};
use sconce_runtime::{Error, Precision, Result, Rng, Runtime};

use super::pictures::Pictures;
use crate::source::Hub;
use crate::vision::Resolution;
use crate::vision::architecture::IMAGENET;
use crate::vision::files::critics::{LpipsStage, read_lpips};
use crate::vision::files::published;
use crate::vision::layers::{Linear, Scheme};
use sconce_runtime::parameters::{Init, Layout, Parameter, Weights};

/// Four poolings must leave a pixel.
const SMALLEST_SIDE: usize = 16;

/// Convolutions at one resolution, and the factors on their features.
struct Stage {
    convolutions: Vec<Linear>,
    site: Site,
    head: Parameter,
}

/// The learned perceptual distance of Zhang et al. (2018), with VGG16.
///
/// ```no_run
/// use sconce_models::{source::Hub, vision::Lpips};
///
/// let lpips = Lpips::open(&sconce_runtime::Runtime::options().open()?, Lpips::VGG16, "vgg.pth", &Hub::from_env())?;
/// let (grey, white) = (vec![128; 64 * 64 * 3], vec![255; 64 * 64 * 3]);
/// println!("{}", lpips.distances(&grey, &white, 64)?[0]);
/// # Ok::<(), sconce_runtime::Error>(())
/// ```
pub struct Lpips {
    stages: Vec<Stage>,
    weights: Weights,
    /// The channels at full resolution.
    channels: usize,
}

impl Lpips {
    /// The Hub id of torchvision's VGG16, which LPIPS was fitted on.
    pub const VGG16: &str = "timm/vgg16.tv_in1k";

    /// Loads VGG16 and LPIPS's five heads, each from a file, a folder or a Hub id. The heads are the file
    /// `weights/v0.1/vgg.pth` of the `lpips` package.
    pub fn open(runtime: &Runtime, vgg: &str, heads: &str, hub: &Hub) -> Result<Self> {
        Self::new(runtime, read_lpips(vgg, heads, hub)?)
    }

    /// Like [`Self::open`] with the released heads, from an installed `lpips` package or else from their authors.
    pub fn with_released_heads(runtime: &Runtime, vgg: &str, hub: &Hub) -> Result<Self> {
        Self::open(runtime, vgg, &published::lpips_heads(runtime, hub)?.to_string_lossy(), hub)
    }

    /// VGG16's shapes with random weights, for benchmarks.
    #[doc(hidden)]
    pub fn random(runtime: &Runtime, seed: u64) -> Result<Self> {
        let (mut rng, mut inputs, mut stages) = (Rng::new(seed).named("lpips"), 3, Vec::new());
        let mut draw =
            |len: usize, spread: f32| Tensor::from_iter((0..len).map(|_| spread * rng.normal()), &Device::Cpu);
        for (width, depth) in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)] {
            let layer = |_| {
                let row = 9 * std::mem::replace(&mut inputs, width);
                Ok([draw(width * row, (2.0 / row as f32).sqrt())?.reshape((width, row))?, draw(width, 0.01)?])
            };
            let convolutions = (0..depth).map(layer).collect::<Result<_>>()?;
            stages.push(LpipsStage { convolutions, head: draw(width, 0.1)?.abs()? });
        }
        Self::new(runtime, stages)
    }

    fn new(runtime: &Runtime, found: Vec<LpipsStage>) -> Result<Self> {
        let (mut layout, mut values, mut stages) = (Layout::default(), HashMap::new(), Vec::new());
        let channels = found[0].head.elem_count();
        for (stage, LpipsStage { convolutions, head }) in (1..).zip(found) {
            let mut layers = Vec::new();
            for (layer, [weight, bias]) in (1..).zip(convolutions) {
                let (site, (outputs, inputs)) = (runtime.site(&format!("lpips.conv{stage}_{layer}")), weight.dims2()?);
                values.extend([(format!("{}.weight", site.path()), weight), (format!("{}.bias", site.path()), bias)]);
                layers.push(Linear::new(site, &mut layout, inputs, outputs, Scheme::FanIn));
            }
            let site = runtime.unlisted_site(&format!("lpips.head{stage}"));
            let factors = layout.add(site.path().into(), head.dims(), Init::Constant(0.0));
            values.insert(site.path().into(), head);
            stages.push(Stage { convolutions: layers, site, head: factors });
        }
        let weights = Weights::new(runtime.unlisted_site("weights"), layout, |spec| {
            values.remove(&spec.name).ok_or_else(|| Error::failed(format!("{} was not read", spec.name)))
        })?;
        Ok(Self { stages, weights, channels })
    }

    /// The distance between each pair of packed RGB images of `side` by `side` pixels, computed under the guard.
    pub fn distances(&self, first: &[u8], second: &[u8], side: usize) -> Result<Vec<f64>> {
        self.distances_at(first, second, Resolution::square(side))
    }

    /// The same for images of any `size`.
    pub fn distances_at(&self, first: &[u8], second: &[u8], size: Resolution) -> Result<Vec<f64>> {
        let (site, each) = (self.weights.site(), size.area().saturating_mul(3));
        if first.is_empty() || first.len() != second.len() || !first.len().is_multiple_of(each) {
            let (first, second) = (first.len(), second.len());
            return Err(Error::input(format!("{first} and {second} bytes are not pairs of RGB images of {size}")));
        }
        let upload = |pixels| Pictures::from_pixels(&Tensor::new(pixels, site.runtime().device())?, size, 255.0);
        let (first, second) = (upload(first)?, upload(second)?);
        site.runtime().guard().run(|| {
            let (distances, _) = self.compare(&first, &second, None)?;
            site.runtime().require_finite("LPIPS", &distances)?;
            Ok(site.download(&distances)?.into_iter().map(f64::from).collect())
        })
    }

    /// Fails for images that are too small to compare.
    #[doc(hidden)]
    pub fn check_size(size: Resolution) -> Result<()> {
        match size.height.min(size.width) {
            SMALLEST_SIDE.. => Ok(()),
            side => Err(Error::input(format!("LPIPS needs images of at least {SMALLEST_SIDE} pixels, not {side}"))),
        }
    }

    /// Each pair's distance. With `scale`, also the f32 gradient of `pictures` in that multiple of their sum.
    #[doc(hidden)]
    pub fn compare(
        &self,
        pictures: &Pictures,
        originals: &Pictures,
        scale: Option<f64>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let (site, size) = (self.weights.site(), Resolution::from(pictures.size()));
        Self::check_size(size)?;
        let most = self.pixels_at_once() / size.area();
        let (mut distances, mut gradients) = (Vec::new(), Vec::new());
        for (pictures, originals) in pictures.parts(most)?.iter().zip(originals.parts(most)?) {
            let (features, targets) = (self.features(pictures)?, self.features(&originals)?);
            let mut sink = Sink { tensor: site.zeros(pictures.count(), Precision::F32)?, accumulate: false };
            let mut grads = Vec::new();
            for ((stage, features), targets) in self.stages.iter().zip(&features).zip(targets) {
                let last = stage.convolutions.len();
                grads.extend(stage.site.feature_distance(FeatureDistance {
                    features: [&features[last], &targets[last]],
                    weights: self.weights.get(stage.head, Precision::F32),
                    distances: &sink,
                    gradient: scale.map(|scale| (scale as f32, stage.convolutions[last - 1].precision())),
                })?);
                sink.accumulate = true;
            }
            distances.push(sink.tensor);
            gradients.extend(self.backward(pictures, &features, grads)?);
        }
        Ok((site.concatenate(&distances)?, scale.map(|_| site.concatenate(&gradients)).transpose()?))
    }

    /// An unfolded matrix is the largest that a pass makes. Without one, there is room to fill a GPU in the last stage too.
    fn pixels_at_once(&self) -> usize {
        let site = self.weights.site();
        let widest = self.stages[0].convolutions.get(1);
        if widest.is_some_and(|layer| !layer.site().unfolds_conv3x3([self.channels; 2])) {
            return 1 << 21;
        }
        let unfolded = if site.runtime().device().is_cpu() { 1 << 24 } else { 5 << 26 };
        unfolded / (9 * self.channels.max(3))
    }

    /// For each stage, its input and every convolution's output, all before ReLU.
    fn features(&self, pictures: &Pictures) -> Result<Vec<Vec<Tensor>>> {
        let (mut size, mut all) = (pictures.size(), Vec::<Vec<Tensor>>::new());
        for Stage { convolutions, .. } in &self.stages {
            let site = convolutions[0].site();
            let input = match all.last().and_then(|previous| previous.last()) {
                None => site.resample(
                    &pictures.values,
                    pictures.conversion(Tiling::pixels(size), IMAGENET),
                    site.precision(),
                ),
                Some(previous) => site.max_pool(previous, size).inspect(|_| size = size.map(|side| side / 2)),
            };
            let mut features = vec![input?];
            for (index, layer) in convolutions.iter().enumerate() {
                let (x, consumer) = (&features[index], self.reader(all.len(), index).unwrap_or(layer).precision());
                let output = if index == 0 && all.is_empty() {
                    let unfolded = site.unfold(x, Window::square(size, 3), false, layer.precision())?;
                    layer.forward(&self.weights, &unfolded, consumer)?
                } else {
                    layer.site().rectified_conv3x3(x, size, layer.parameters(&self.weights, consumer), consumer)?
                };
                features.push(output);
            }
            all.push(features);
        }
        Ok(all)
    }

    /// The convolution after number `index` of `stage`.
    fn reader(&self, stage: usize, index: usize) -> Option<&Linear> {
        self.stages[stage..].iter().flat_map(|stage| &stage.convolutions).nth(index + 1)
    }

    /// From the gradient that each stage's distance gives its output, if there are any, to that of the pictures.
    fn backward(&self, pictures: &Pictures, features: &[Vec<Tensor>], grads: Vec<Tensor>) -> Result<Option<Tensor>> {
        let mut below: Option<Tensor> = None;
        for (depth, mut grad) in grads.into_iter().enumerate().rev() {
            let (Stage { convolutions, site, .. }, features) = (&self.stages[depth], &features[depth]);
            let size = pictures.size().map(|side| side >> depth);
            if let Some(pooled) = below {
                site.max_pool_backward(&pooled, &features[convolutions.len()], size, &grad)?;
            }
            for (index, layer) in convolutions.iter().enumerate().rev() {
                let earlier = self.stages[..depth]
                    .iter()
                    .flat_map(|stage| &stage.convolutions)
                    .chain(&convolutions[..index])
                    .last();
                grad = match earlier {
                    Some(earlier) => {
                        let operands = [self.weights.get(layer.weight, layer.precision()), &features[index]];
                        layer.site().rectified_conv3x3_backward(&grad, size, operands, earlier.precision())?
                    }
                    None => layer.site().fold(Fold {
                        gradient: &layer.input_gradient(&self.weights, &grad, layer.precision())?,
                        window: Window::square(size, 3),
                        rectified: None,
                        added: None,
                        output: Precision::F32,
                    })?,
                };
            }
            below = Some(grad);
        }
        let conversion = pictures.conversion(Tiling::pixels(pictures.size()), IMAGENET);
        below.map(|grad| self.weights.site().resample_backward(&grad, conversion)).transpose()
    }
}
