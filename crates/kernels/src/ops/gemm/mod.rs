//! Matrix products over strided views, by any of several routes, and the means to check a route.

pub(crate) mod cpu;
#[cfg(target_arch = "x86_64")]
mod packed;
mod periodic;
mod probe;
pub(crate) mod reference;
mod shape;
mod spot_check;
mod tensor_cores;

use std::fmt;
use std::str::FromStr;

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

pub use probe::{GemmProbe, Pattern};
pub use shape::GemmShape;
pub use spot_check::GemmSample;

pub use crate::flag::FaultFlag;

use crate::backend::Engine;
use crate::gpu::{Source, cuda_source};
use crate::memory::{Buffer, View};
use crate::precision::TF32_ERROR;
use crate::{Backend, Error, Precision, Result, Simd};

const SOURCE: Source = cuda_source!("checkers.cu");

/// A way to compute matrix products.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub enum Route {
    /// cuBLASLt's best algorithm.
    CublasLt,
    /// cuBLASLt's second choice.
    CublasLtSecond,
    /// Plain cuBLAS.
    Cublas,
    /// cuBLASLt with f32 operands rounded to TF32. A job uses it only in place of a 16-bit type that has failed.
    CublasLtTf32,
    /// Vector kernels in f32, on the CPU: Sconce's own from AVX2 on, and otherwise the `gemm` crate's.
    Simd,
    /// Plain loops on the CPU.
    Portable,
    /// Operands copied from the GPU, multiplied on the CPU, and copied back.
    Host,
    /// `Tensor::matmul`. It is probed for other people's models, and never used for a job.
    Candle,
    /// Sconce's own kernels for 16-bit types, on a GPU since Ampere.
    TensorCores,
    /// Sconce's own kernel for bf16 on Intel's matrix units.
    Amx,
    /// Sconce's own kernel for AVX-512's bf16 instructions.
    Avx512Bf16,
}

impl Route {
    /// Whether someone else's library multiplies.
    pub fn is_library(self) -> bool {
        !matches!(self, Self::TensorCores | Self::Amx | Self::Avx512Bf16 | Self::Portable | Self::Host)
    }

    /// The relative error that it may add to each term, by rounding both operands.
    #[doc(hidden)]
    pub fn operand_error(self) -> f64 {
        if self == Self::CublasLtTf32 { 2.0 * TF32_ERROR } else { 0.0 }
    }
}

const ROUTE_NAMES: [(Route, &str); 11] = [
    (Route::CublasLt, "cublaslt"),
    (Route::CublasLtSecond, "cublaslt-second"),
    (Route::Cublas, "cublas"),
    (Route::TensorCores, "tensor-cores"),
    (Route::CublasLtTf32, "cublaslt-tf32"),
    (Route::Amx, "amx"),
    (Route::Avx512Bf16, "avx512-bf16"),
    (Route::Simd, "simd"),
    (Route::Portable, "portable"),
    (Route::Host, "cpu"),
    (Route::Candle, "candle"),
];

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(ROUTE_NAMES.iter().find(|(route, _)| route == self).map_or("", |(_, name)| name))
    }
}

impl FromStr for Route {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ROUTE_NAMES.iter().find(|(_, name)| *name == text).map(|(route, _)| *route).ok_or_else(|| {
            Error::input(format!("unknown route `{text}`: use one of {}", ROUTE_NAMES.map(|(_, name)| name).join(", ")))
        })
    }
}

impl TryFrom<String> for Route {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Route> for String {
    fn from(route: Route) -> Self {
        route.to_string()
    }
}

/// `c = alpha * a b + bias`, or `c += alpha * a b`, accumulated in f32.
///
/// Operands are views of up to four dimensions, the first two being a batch. `a` and `b` have one type, and may be
/// transposed or broadcast over the batch. `c` has their type or f32, and contiguous rows.
#[derive(Clone, Copy)]
pub struct Gemm<'a> {
    /// `[.., m, k]`.
    pub a: &'a Tensor,
    /// `[.., k, n]`.
    pub b: &'a Tensor,
    /// `[.., m, n]`.
    pub c: &'a Tensor,
    /// `[n]` in `c`'s type, for a product that is neither batched nor accumulated.
    pub bias: Option<&'a Tensor>,
    /// A factor on the product.
    pub alpha: f32,
    /// Whether to add to `c`. Otherwise it need not be initialised.
    pub accumulate: bool,
    /// What `accumulate` adds to in place of `c`'s own values. It has the shape and the type of `c`.
    pub addend: Option<&'a Tensor>,
}

impl<'a> Gemm<'a> {
    /// `c = a b`.
    pub fn new(a: &'a Tensor, b: &'a Tensor, c: &'a Tensor) -> Self {
        Self { a, b, c, bias: None, alpha: 1.0, accumulate: false, addend: None }
    }
}

/// A [`Gemm`] whose shapes and types agree.
#[derive(Clone, Copy)]
pub(crate) struct Operands<'a> {
    pub(crate) a: View<'a>,
    pub(crate) b: View<'a>,
    pub(crate) c: View<'a>,
    pub(crate) bias: Buffer<'a>,
    pub(crate) alpha: f32,
    pub(crate) accumulate: bool,
    /// How many bytes after `c` the values to add to are, for cuBLASLt.
    pub(crate) addend_offset: usize,
    precisions: [Precision; 2],
}

impl Backend {
    /// This backend's routes in `precision`, best first. [`Route::Host`] comes after them, for f32 on a GPU.
    pub fn routes(&self, precision: Precision) -> &'static [Route] {
        match &self.engine {
            Engine::Cpu(Simd::None) => &[Route::Portable],
            #[cfg(target_arch = "x86_64")]
            Engine::Cpu(Simd::Avx512) if precision == Precision::Bf16 => packed::bf16_routes(),
            Engine::Cpu(_) => &[Route::Simd, Route::Portable],
            Engine::Gpu(gpu) if gpu.info().has_bf16() && precision != Precision::F32 => {
                &[Route::CublasLt, Route::CublasLtSecond, Route::Cublas, Route::TensorCores]
            }
            Engine::Gpu(_) => &[Route::CublasLt, Route::CublasLtSecond, Route::Cublas],
        }
    }

    fn operands<'a>(&self, gemm: Gemm<'a>) -> Result<Operands<'a>> {
        let (a, b, c) = (self.view(gemm.a)?, self.view(gemm.b)?, self.view(gemm.c)?);
        let [outer, inner, m, n] = c.dims;
        let precisions @ [input, output] = [Precision::of(gemm.a)?, Precision::of(gemm.c)?];
        let problem = if a.dims[..3] != [outer, inner, m] || b.dims != [outer, inner, a.dims[3], n] {
            "their shapes do not agree"
        } else if gemm.a.dtype() != gemm.b.dtype() || ![input, Precision::F32].contains(&output) {
            "their types do not agree"
        } else if gemm.c.elem_count() > 0
            && (a.dims[3] == 0 || c.is_transposed() || ![a, b, c].iter().all(View::is_blas_layout))
        {
            "their strides do not describe matrices"
        } else if gemm.bias.is_some_and(|bias| bias.dtype() != gemm.c.dtype() || gemm.accumulate || outer * inner > 1) {
            "the bias does not fit"
        } else {
            let bias = self.optional(gemm.bias, n)?;
            return Ok(Operands {
                a,
                b,
                c,
                bias,
                alpha: gemm.alpha,
                accumulate: gemm.accumulate,
                addend_offset: 0,
                precisions,
            });
        };
        let [a, b, c] =
            [gemm.a, gemm.b, gemm.c].map(|tensor| format!("{} {:?}", tensor.dtype().as_str(), tensor.dims()));
        Err(Error::input(format!("cannot multiply {a} by {b} into {c}: {problem}")))
    }

    /// What a probe needs to know of `gemm`, or an error if it is malformed.
    pub fn gemm_shape(&self, gemm: Gemm) -> Result<GemmShape> {
        Ok(self.operands(gemm)?.shape())
    }

    /// Computes `gemm` by `route`, unchecked.
    pub fn gemm(&self, route: Route, gemm: Gemm) -> Result<()> {
        let mut operands = self.operands(gemm)?;
        if gemm.c.elem_count() == 0 {
            return Ok(());
        }
        if let Some(addend) = gemm.addend {
            let offset = self.view(addend)?.buffer.address.wrapping_sub(operands.c.buffer.address);
            let is_alike =
                (addend.dtype(), addend.dims(), addend.stride()) == (gemm.c.dtype(), gemm.c.dims(), gemm.c.stride());
            // Its algorithms are chosen by alignment, up to 256 bytes.
            if route == Route::CublasLt && is_alike && offset.is_multiple_of(256) {
                operands.addend_offset = offset;
            } else {
                self.copy_strided(addend, gemm.c)?;
                return self.gemm(route, Gemm { addend: None, ..gemm });
            }
        }
        match (&self.engine, route) {
            #[cfg(target_arch = "x86_64")]
            (_, Route::Amx | Route::Avx512Bf16) if self.routes(Precision::of(gemm.a)?).contains(&route) => {
                cpu::gemm_in_bf16(route, &operands)
            }
            (Engine::Cpu(simd), Route::Simd) => cpu::gemm(*simd, &operands),
            (Engine::Cpu(_), Route::Portable) => cpu::gemm(Simd::None, &operands),
            (_, Route::Candle) if gemm.bias.is_none() && !gemm.accumulate => {
                #[expect(clippy::disallowed_methods, reason = "this is the route under test")]
                let product = gemm.a.matmul(gemm.b)?;
                // By candle too, since its own kernels may not run on this GPU at all.
                self.overwrite(gemm.c, &(product * f64::from(gemm.alpha))?)?;
            }
            (Engine::Gpu(gpu), Route::TensorCores) if self.routes(Precision::of(gemm.a)?).contains(&route) => {
                self.gemm_on_tensor_cores(gpu, gemm)?
            }
            (Engine::Gpu(_), Route::Host) => self.gemm_on_host(gemm)?,
            (Engine::Gpu(gpu), Route::Cublas) if let Some(bias) = gemm.bias => {
                self.overwrite(gemm.c, &bias.unsqueeze(0)?)?;
                gpu.gemm(route, &Operands { bias: Buffer::ABSENT, accumulate: true, ..operands })?;
            }
            (Engine::Gpu(gpu), Route::CublasLt | Route::CublasLtSecond | Route::CublasLtTf32 | Route::Cublas) => {
                gpu.gemm(route, &operands)?
            }
            _ => return Err(Error::input(format!("the route {route} does not run on this device"))),
        }
        Ok(())
    }

    fn gemm_on_host(&self, gemm: Gemm) -> Result<()> {
        let host = Self::cpu(Simd::detect());
        let fetch = |tensor: &Tensor| self.to_host(&self.contiguous(tensor)?);
        let c = if gemm.accumulate { fetch(gemm.c)? } else { host.output(gemm.c.shape(), Precision::of(gemm.c)?)? };
        let bias = gemm.bias.map(fetch).transpose()?;
        host.gemm(Route::Simd, Gemm { a: &fetch(gemm.a)?, b: &fetch(gemm.b)?, c: &c, bias: bias.as_ref(), ..gemm })?;
        self.overwrite(gemm.c, &c.to_device(self.device())?)
    }
}
