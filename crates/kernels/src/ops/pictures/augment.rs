//! DiffAug: a shift, brightness, saturation, contrast and a cut-out, in that order.
//!
//! The change of colour is a symmetric linear map, so one kernel serves both directions.

use candle_core::Tensor;

use super::SOURCE;
use crate::backend::Engine;
use crate::cpu::math::sum_of;
use crate::gpu::Launch;
use crate::memory::Buffer;
use crate::{Backend, Precision, Result};

/// What is done to one picture. The default does nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Augmentation {
    /// The pixel at `[y, x]` is taken from that far down and to the right. Outside the picture it is zero.
    pub shift: [i32; 2],
    /// Added to every value.
    pub brightness: f32,
    /// A factor on the distance from a pixel's mean.
    pub saturation: f32,
    /// A factor on the distance from the picture's mean.
    pub contrast: f32,
    /// The first row and column that are set to zero, and how many of each.
    pub cut: [i32; 4],
}

impl Default for Augmentation {
    fn default() -> Self {
        Self { shift: [0; 2], brightness: 0.0, saturation: 1.0, contrast: 1.0, cut: [0; 4] }
    }
}

impl Augmentation {
    /// The order of `Augmentation` in the CUDA source.
    fn numbers(&self) -> [f32; 9] {
        let ([down, right], [top, left, tall, wide]) = (self.shift.map(|at| at as f32), self.cut.map(|at| at as f32));
        [down, right, self.brightness, self.saturation, self.contrast, top, left, tall, wide]
    }

    /// Moves every pixel by `sign` times the shift.
    fn moved(&self, values: &[f32], [height, width]: [i32; 2], sign: i32) -> Vec<f32> {
        let pixel = |at: i32| {
            let (y, x) = (at / width + sign * self.shift[0], at % width + sign * self.shift[1]);
            let inside = (0..height).contains(&y) && (0..width).contains(&x);
            if inside { values.as_chunks().0[(y * width + x) as usize] } else { [0.0; 3] }
        };
        (0..height * width).flat_map(pixel).collect()
    }

    fn recolour(&self, values: &mut [f32]) {
        let total: f64 = values.chunks(1024).map(|values| f64::from(sum_of(values, |value| value))).sum();
        let level = (1.0 - self.contrast) * (total / values.len() as f64) as f32;
        for pixel in values.as_chunks_mut::<3>().0 {
            let grey = (pixel[0] + pixel[1] + pixel[2]) / 3.0;
            *pixel = pixel.map(|value| self.contrast * (grey + self.saturation * (value - grey)) + level);
        }
    }

    fn cut_out(&self, values: &mut [f32], [height, width]: [i32; 2]) {
        let [top, left, tall, wide] = self.cut;
        let [start, end] = [left, left + wide].map(|x| 3 * x.clamp(0, width) as usize);
        for y in top.max(0)..(top + tall).min(height) {
            values[(3 * y * width) as usize..][start..end].fill(0.0);
        }
    }
}

impl Backend {
    /// Augments f32 pictures with a row for each pixel. With `backward`, it maps the result's gradient to theirs.
    pub fn augment(
        &self,
        pictures: &Tensor,
        size: [usize; 2],
        changes: &[Augmentation],
        backward: bool,
    ) -> Result<Tensor> {
        let (images, each) = (changes.len(), 3 * size[0] * size[1]);
        let output = self.output(pictures.shape(), Precision::F32)?;
        let (source, result) = (self.f32_buffer(pictures, images * each)?, Buffer::of(&output)?);
        match &self.engine {
            Engine::Cpu(simd) => {
                simd.map(images, 1, |images| {
                    let (change, size, mut values) =
                        (&changes[images.start], size.map(|side| side as i32), vec![0.0; each]);
                    source.read(images.start * each, &mut values);
                    if backward {
                        change.cut_out(&mut values, size);
                        change.recolour(&mut values);
                        values = change.moved(&values, size, -1);
                    } else {
                        values = change.moved(&values, size, 1);
                        values.iter_mut().for_each(|value| *value += change.brightness);
                        change.recolour(&mut values);
                        change.cut_out(&mut values, size);
                    }
                    result.write(images.start * each, &values);
                });
            }
            Engine::Gpu(gpu) => {
                let numbers = changes.iter().flat_map(Augmentation::numbers).collect();
                let changes = self.upload(numbers, 9 * images, Precision::F32)?;
                gpu.launch(
                    &Launch::new(&SOURCE, "augment").grid(images, 1024),
                    &[&source, &result, &Buffer::of(&changes)?, &size[0], &size[1], &usize::from(backward)],
                )?;
            }
        }
        Ok(output)
    }
}
