//! GELU in both its forms. cuBLASLt's epilogue has only the tanh form, which most of these models were not trained with.

pub(crate) mod reference;

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use super::columns::Sink;
use crate::backend::Engine;
use crate::cpu::TASK_ELEMENTS;
use crate::cpu::math::{add_to, exp};
use crate::gpu::{Launch, Source, cuda_source, lanes};
use crate::memory::Buffer;
use crate::{Backend, Precision, Result};

const SOURCE: Source = cuda_source!("gelu.cu");

/// Which GELU a model was trained with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Gelu {
    /// The exact one.
    Erf,
    /// The approximation.
    Tanh,
}

/// Evaluates `$body` with `$terms` as the function that gives the factor on `x` and that factor's derivative. The body is
/// compiled once for each form, so that its loops vectorise.
macro_rules! with_terms {
    ($form:expr, $terms:ident => $body:expr) => {
        match $form {
            Gelu::Erf => {
                let $terms = normal_terms;
                $body
            }
            Gelu::Tanh => {
                let $terms = logistic_terms;
                $body
            }
        }
    };
}

/// The tanh form's stand-ins for [`normal_terms`].
#[inline(always)]
fn logistic_terms(x: f32) -> (f32, f32) {
    let small = exp(-x.abs() * (1.595_769_2 + 0.071_354_814 * x * x));
    let large = 1.0 / (1.0 + small);
    (if x < 0.0 { small * large } else { large }, small * large * large * (1.595_769_2 + 0.214_064_45 * x * x))
}

/// The standard normal distribution and density at `x`, within 1e-7 (Abramowitz and Stegun, 7.1.26).
#[inline(always)]
fn normal_terms(x: f32) -> (f32, f32) {
    let (t, gauss) = (1.0 / (1.0 + 0.231_641_9 * x.abs()), exp(-0.5 * x * x));
    let series = t * (0.254_829_6 + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))));
    let tail = 0.5 * gauss * series;
    (if x < 0.0 { tail } else { 1.0 - tail }, 0.398_942_3 * gauss)
}

impl Backend {
    /// `gelu(x)` in `precision`.
    pub fn gelu(&self, x: &Tensor, form: Gelu, precision: Precision) -> Result<Tensor> {
        let (len, output) = (x.elem_count(), self.output(x.shape(), precision)?);
        let (x, y) = (self.optional(Some(x), len)?, Buffer::of(&output)?);
        match &self.engine {
            Engine::Cpu(simd) => {
                simd.map(
                    len,
                    TASK_ELEMENTS,
                    #[inline(always)]
                    |range| {
                        // In short pieces, so that memory is fetched while the last one is worked on.
                        let mut piece = [0.0; 256];
                        for start in range.clone().step_by(piece.len()) {
                            let len = piece.len().min(range.end - start);
                            let values = &mut piece[..len];
                            x.read(start, values);
                            with_terms!(form, terms => for value in &mut *values {
                                *value *= terms(*value).0;
                            });
                            y.write(start, values);
                        }
                    },
                );
            }
            Engine::Gpu(gpu) => {
                let lanes = lanes(8, len, &[x, y]);
                let launch = Launch::new(&SOURCE, "gelu").element("INPUT", x.element).element("OUTPUT", y.element);
                let launch = launch.constant("TANH", usize::from(form == Gelu::Tanh));
                gpu.launch(&launch.constant("LANES", lanes).threads_for(len / lanes), &[&x, &y])?;
            }
        }
        Ok(output)
    }

    /// The gradient of the matrix `x`, in its type. Its column sums, the gradient of a bias in `x`, go to `bias`.
    /// It also returns `gelu(x)` again, in `gradient`'s type, so that the forward pass need not keep it.
    pub fn gelu_backward(
        &self,
        gradient: &Tensor,
        x: &Tensor,
        form: Gelu,
        bias: Option<&Sink>,
    ) -> Result<(Tensor, Tensor)> {
        let (rows, width) = x.dims2()?;
        let output = self.output((rows, width), Precision::of(x)?)?;
        let again = self.output((rows, width), Precision::of(gradient)?)?;
        let operands = [
            self.optional(Some(gradient), rows * width)?,
            self.buffer(x, rows * width)?,
            Buffer::of(&output)?,
            Buffer::of(&again)?,
        ];
        match &self.engine {
            Engine::Cpu(simd) => {
                let [gradient, x, x_gradient, y] = operands;
                let partials = simd.map_rows(
                    rows,
                    width,
                    #[inline(always)]
                    |rows| {
                        let [mut values, mut inputs, mut sums] = [(); 3].map(|()| vec![0.0; width]);
                        for row in rows {
                            gradient.read(row * width, &mut values);
                            x.read(row * width, &mut inputs);
                            with_terms!(form, terms => for (value, input) in values.iter_mut().zip(&mut inputs) {
                                let (distribution, density) = terms(*input);
                                *value *= distribution + *input * density;
                                *input *= distribution;
                            });
                            add_to(&mut sums, &values);
                            x_gradient.write(row * width, &values);
                            y.write(row * width, &inputs);
                        }
                        sums
                    },
                );
                self.finish_on_cpu(&partials, width, &[bias])?;
            }
            Engine::Gpu(gpu) => self.sum_columns_on_gpu(gpu, Some(form), operands, width, bias)?,
        }
        Ok((output, again))
    }
}
