//! LPIPS's distance between two sets of features, with its gradient in the same pass.

pub(crate) mod reference;

use candle_core::Tensor;

use super::columns::Sink;
use crate::backend::Engine;
use crate::cpu::math::{dot, relu};
use crate::gpu::{Launch, Source, cuda_source, lanes};
use crate::memory::Buffer;
use crate::{Backend, Error, Precision, Result};

const SOURCE: Source = cuda_source!("distance.cu");
/// Added to each norm. The CUDA source has the same.
const EPSILON: f32 = 1e-10;

/// The mean over an image's rows of `Σ weight (a / |a| - b / |b|)²`, where `a` and `b` have been through ReLU.
#[derive(Clone, Copy)]
pub struct FeatureDistance<'a> {
    /// The matrices `a` and `b`, before ReLU.
    pub features: [&'a Tensor; 2],
    /// An f32 factor for each column.
    pub weights: &'a Tensor,
    /// Gets one value for each image.
    pub distances: &'a Sink,
    /// Asks for the gradient of `a` in the sum of the distances, times this factor and in this type.
    pub gradient: Option<(f32, Precision)>,
}

impl Backend {
    /// Measures the distances, and returns the gradient if it was asked for.
    pub fn feature_distance(&self, distance: FeatureDistance) -> Result<Option<Tensor>> {
        let ((rows, width), images) = (distance.features[0].dims2()?, distance.distances.tensor.elem_count());
        if !rows.is_multiple_of(images) {
            return Err(Error::input(format!("cannot cut {rows} rows into {images} images")));
        }
        let each = rows / images.max(1);
        // An image is a column here, so that summing columns gives its distance.
        let terms = self.output((each, images), Precision::F32)?;
        let gradient = distance.gradient.map(|(_, precision)| self.output((rows, width), precision)).transpose()?;
        let scale = distance.gradient.map_or(0.0, |(scale, _)| scale);
        let [first, second] = distance.features.map(|features| self.optional(Some(features), rows * width));
        let (first, second, weights) = (first?, second?, self.f32_buffer(distance.weights, width)?);
        let (results, grads) = (Buffer::of(&terms)?, self.optional(gradient.as_ref(), rows * width)?);
        match &self.engine {
            Engine::Cpu(simd) => {
                let weights: Vec<f32> = weights.to_vec_or(1.0, width).iter().map(|w| w / each as f32).collect();
                simd.map_rows(
                    rows,
                    width,
                    #[inline(always)]
                    |rows| {
                        let [mut a, mut b, mut pulls] = [(); 3].map(|()| vec![0.0; width]);
                        for row in rows {
                            first.read(row * width, &mut a);
                            second.read(row * width, &mut b);
                            a.iter_mut().chain(&mut b).for_each(|value| *value = relu(*value));
                            let (norm, other_norm) = (dot(&a, &a).sqrt(), dot(&b, &b).sqrt());
                            let (inverse, other_inverse) = (1.0 / (norm + EPSILON), 1.0 / (other_norm + EPSILON));
                            for (((a, b), pull), weight) in a.iter().zip(&mut b).zip(&mut pulls).zip(&weights) {
                                *b = a * inverse - *b * other_inverse;
                                *pull = weight * *b;
                            }
                            results.write(row % each * images + row / each, &[dot(&pulls, &b)]);
                            if grads.is_present() {
                                let along = dot(&pulls, &a) * inverse / norm;
                                for (a, pull) in a.iter_mut().zip(&pulls) {
                                    *a = if *a > 0.0 { 2.0 * scale * inverse * (pull - *a * along) } else { 0.0 };
                                }
                                grads.write(row * width, &a);
                            }
                        }
                    },
                );
            }
            Engine::Gpu(gpu) => {
                let lanes = lanes(8, width, &[first, second, weights]);
                let team = (width / lanes).next_power_of_two().min(32);
                let launch = Launch::new(&SOURCE, "feature_distance")
                    .element("FIRST", first.element)
                    .element("SECOND", second.element)
                    .element("GRADIENT", if grads.is_present() { grads.element } else { first.element })
                    .constant("LANES", lanes)
                    .constant("TEAM", team)
                    .threads_for(rows * team);
                gpu.launch(&launch, &[&first, &second, &weights, &results, &grads, &each, &images, &scale])?;
            }
        }
        self.column_sums(&terms, distance.distances).map(|()| gradient)
    }
}
