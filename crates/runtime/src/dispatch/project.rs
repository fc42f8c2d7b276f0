//! Linear layers over weights in their stored form: directly if that passes its probe, and otherwise by unpacking a
//! slice of rows at a time for the library's products.

use std::cell::OnceCell;

use candle_core::Tensor;
use sconce_kernels::ops::decoder::RmsNorm;
use sconce_kernels::ops::gemm::Gemm;
use sconce_kernels::ops::matrix::{Format, Matrix};
use sconce_kernels::ops::project::{Projection, ProjectionShape};

use super::F16_MAX;
use super::rung::{Call, Probe, Rung, SpotCheck};
use crate::fault::Symptom;
use crate::pass::Direction::Forward;
use crate::pass::Watch;
use crate::probe::Job;
use crate::site::Site;
use crate::{Error, Precision, Result};

/// The most weights that exist in a wider type at once, on the CPU and on a GPU.
const MAX_UNPACKED: [usize; 2] = [1 << 21, 1 << 26];

/// What becomes of a layer's products.
#[derive(Clone, Copy)]
pub enum Epilogue<'a> {
    /// They go as they are to a module that computes in this type.
    For(Precision),
    /// The first half gates the second, as in SwiGLU, for a module that computes in this type.
    GatedFor(Precision),
    /// They are added to the values of this f32 tensor, which an unchecked pass may overwrite.
    AddedTo(&'a Tensor),
}

/// A layer's input, which is normalised or rounded once and only if a kernel needs that.
struct Input<'a> {
    x: &'a Tensor,
    norm: Option<RmsNorm<'a>>,
    precision: Precision,
    prepared: OnceCell<Result<Tensor>>,
}

impl Input<'_> {
    fn prepared(&self, site: &Site) -> Result<&Tensor> {
        let prepare = || match self.norm {
            Some(norm) => site.backend().rms_norm(self.x, norm, self.precision),
            None => site.backend().cast(self.x, self.precision),
        };
        self.prepared.get_or_init(prepare).as_ref().map_err(Error::clone)
    }
}

impl Site {
    /// `norm(x) weightsᵀ`, where `weights` are the layer's rows in one or more parts. With a norm, `x` is f32.
    pub fn project(&self, x: &Tensor, norm: Option<RmsNorm>, weights: &[Matrix], epilogue: Epilogue) -> Result<Tensor> {
        self.labelled(|backend| {
            let input = Input { x, norm, precision: self.precision(), prepared: OnceCell::new() };
            let (tokens, n) = (x.dims2()?.0, weights.iter().map(|part| part.shape()[0]).sum::<usize>());
            let y = match (epilogue, weights) {
                (Epilogue::For(consumer), _) => self.side_by_side(&input, weights, (tokens, n), consumer)?,
                (Epilogue::GatedFor(consumer), _) => {
                    let y = self.unfilled((tokens, n / 2), self.output_for(consumer))?;
                    let halves = match weights {
                        [both] => Some([both.rows(0..n / 2), both.rows(n / 2..n)]),
                        [gate, up] if gate.format() == up.format() => Some([gate.clone(), up.clone()]),
                        _ => None,
                    };
                    match halves {
                        Some([gate, up]) if self.directly(&input, &gate, Some(&up), None, &y)? => y,
                        _ => {
                            let both = self.side_by_side(&input, weights, (tokens, n), consumer)?;
                            backend.swiglu(&both, self.output_for(consumer))?
                        }
                    }
                }
                (Epilogue::AddedTo(residual), [whole]) => {
                    let y = self.unfilled((tokens, n), Precision::F32)?;
                    if self.directly(&input, whole, None, Some(residual), &y)? {
                        y
                    } else if matches!(self.runtime.0.passes.watch(), Watch::Off) {
                        self.by_library(&input, whole, Some(residual), residual)?;
                        residual.clone()
                    } else {
                        // The checksum needs the residual as it was.
                        self.by_library(&input, whole, Some(residual), &y)?;
                        y
                    }
                }
                (Epilogue::AddedTo(_), _) => return Err(Error::input("a layer with a residual must be one matrix")),
            };
            self.observe(&y).map(|()| y)
        })
    }

    /// See [`sconce_kernels::Backend::placed_bytes`].
    pub fn placed_bytes(&self, format: Format, shape: [usize; 2]) -> usize {
        self.backend().placed_bytes(format, shape)
    }

    fn side_by_side(
        &self,
        input: &Input,
        weights: &[Matrix],
        shape: (usize, usize),
        consumer: Precision,
    ) -> Result<Tensor> {
        let (y, mut first) = (self.unfilled(shape, self.output_for(consumer))?, 0);
        for part in weights {
            let columns = y.narrow(1, first, part.shape()[0])?;
            if !self.directly(input, part, None, None, &columns)? {
                self.by_library(input, part, None, &columns)?;
            }
            first += part.shape()[0];
        }
        Ok(y)
    }

    /// Whether the direct kernel has filled `y`.
    fn directly(
        &self,
        input: &Input,
        weights: &Matrix,
        up: Option<&Matrix>,
        residual: Option<&Tensor>,
        y: &Tensor,
    ) -> Result<bool> {
        let (backend, &Input { x, norm, precision, .. }) = (self.backend(), input);
        let tf32 = self.allows_tf32()?;
        let mut projection = Projection { x, norm, weights, up, residual, y, products: None, precision, tf32 };
        if norm.is_none() || !backend.projects(&projection.shape()?) {
            projection = Projection { x: input.prepared(self)?, norm: None, ..projection };
        }
        let shape = projection.shape()?;
        if !backend.projects(&shape) {
            return Ok(false);
        }
        let rung = DirectProduct { site: self, projection, shape, products: None };
        Ok(self.attempt_or_report(rung, ["direct products", "unpacked weights"])?.is_some())
    }

    /// In an unchecked pass, `y` is the `residual` itself.
    fn by_library(&self, input: &Input, weights: &Matrix, residual: Option<&Tensor>, y: &Tensor) -> Result<()> {
        let backend = self.backend();
        let precision = input.precision;
        let x = input.prepared(self)?;
        let multiply = |weights: &Matrix, values: &Tensor, first: usize| {
            let n = weights.shape()[0];
            let y = &y.narrow(1, first, n)?;
            let accumulate = residual.is_some();
            let checked = residual.filter(|_| !matches!(self.runtime.0.passes.watch(), Watch::Off));
            let residual = checked.map(|residual| backend.contiguous(&residual.narrow(1, first, n)?)).transpose()?;
            let residual = residual.as_ref();
            let layer =
                Projection { x, norm: None, weights, up: None, residual, y, products: None, precision, tf32: false };
            let values = values.t()?;
            let gemm = Gemm { accumulate, addend: residual, ..Gemm::new(x, &values, y) };
            self.gemm_of_layer(gemm, [true, false, false], Forward, Some(layer))
        };
        if let Some(values) = weights.as_tensor(precision) {
            return multiply(weights, &values, 0);
        }
        let [n, k] = weights.shape();
        let step = (MAX_UNPACKED[usize::from(backend.gpu().is_some())] / k).next_multiple_of(128).max(128);
        for first in (0..n).step_by(step) {
            let rows = weights.rows(first..first + step);
            multiply(&rows, &backend.unpack(&rows, None, precision)?, first)?;
        }
        Ok(())
    }
}

/// A product that reads the weights in their stored form.
struct DirectProduct<'a> {
    site: &'a Site,
    projection: Projection<'a>,
    shape: ProjectionShape,
    /// Where the kernel leaves its plain products, if they are to be checked.
    products: Option<Tensor>,
}

impl DirectProduct<'_> {
    fn with_products(&self) -> Projection<'_> {
        Projection { products: self.products.as_ref(), ..self.projection }
    }
}

impl Rung for DirectProduct<'_> {
    type Output = ();

    fn call(&self) -> Call {
        Call::fused(self.projection.precision, Forward, self.shape.k, self.shape.flops())
    }

    fn probe(&self, symptom: Option<Symptom>) -> Probe {
        Job::Projection { shape: self.site.backend().projection_to_probe(self.shape), symptom }.into()
    }

    fn describe(&self) -> String {
        self.shape.to_string()
    }

    fn prepare_check(&mut self, _: u64, _: bool) -> Result<()> {
        let Self { site, shape, .. } = *self;
        if site.backend().keeps_products(&shape) {
            self.products = Some(site.unfilled((shape.matrices(), shape.tokens, shape.n), Precision::F32)?);
        }
        Ok(())
    }

    fn launch(&self) -> Result<()> {
        self.site.backend().project(self.with_products())
    }

    fn result(&self, _: &()) -> &Tensor {
        self.projection.y
    }

    fn spot_check(&self, _: &(), check: SpotCheck) -> Result<()> {
        self.site.backend().checksum_projection(self.with_products(), check.flag, check.label)
    }

    fn what_is_out_of_range(&self) -> Result<Option<&'static str>> {
        let Self { site, projection, .. } = *self;
        let added = projection.residual.map_or(Ok(0.0), |residual| site.largest(residual))?;
        if !(site.largest(projection.x)? + added).is_finite() {
            return Ok(Some("input"));
        }
        let y = site.unfilled(projection.y.shape(), Precision::F32)?;
        site.backend().project(Projection { y: &y, ..projection })?;
        let largest = site.largest(&y)?;
        let overflows = Precision::of(projection.y)? == Precision::F16 && largest.is_finite() && largest > F16_MAX;
        Ok(overflows.then_some("output"))
    }
}
