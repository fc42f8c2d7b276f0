//! A linear layer and the GELU behind it in one kernel, and the same pair in the backward pass. Hopper and bf16 only.
//!
//! The product is rounded before GELU sees it, so the results are those of the two separate kernels. What is saved is
//! the time of GELU's own pass over memory, which here runs beside the next tile's product.

pub(crate) mod reference;

use std::fmt;

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

pub use reference::probe_gelu_product;

use super::columns::Sink;
use super::gelu::Gelu;
use super::gemm::FaultFlag;
use crate::gpu::twin::twin;
use crate::gpu::{Argument, Gpu, Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::{Backend, Error, Precision, Result};

const SOURCE: Source = cuda_source!("gelu_product.cu");
const SPOT_CHECK: Source = cuda_source!("check_gelu_product.cu");
/// `HEIGHT`, `WIDTH` and the size of `Shared` in the CUDA source.
const TILE: [usize; 2] = [128, 256];
const SHARED_BYTES: usize = (212 << 10) + 256;
const SAMPLES: usize = 32;

/// Which of the two products it is.
#[derive(Clone, Copy)]
pub enum GeluPass<'a> {
    /// `hidden = x weightᵀ + bias`.
    Forward {
        /// `[n]`.
        bias: &'a Tensor,
    },
    /// The gradient of `hidden` is `x weight * gelu'(hidden)`.
    Backward {
        /// `[m, n]`.
        hidden: &'a Tensor,
    },
}

/// The operands of one call.
#[derive(Clone, Copy)]
pub struct GeluProduct<'a> {
    /// `[m, k]`: the input of the layer before GELU, or the gradient of the output of the layer after it.
    pub x: &'a Tensor,
    /// That layer's weight.
    pub weight: &'a Tensor,
    /// Which GELU.
    pub form: Gelu,
    /// The direction, with its third operand.
    pub pass: GeluPass<'a>,
}

/// Everything about a [`GeluProduct`] that decides which code runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GeluProductShape {
    /// Rows of the result.
    pub m: usize,
    /// Columns of the result.
    pub n: usize,
    /// The inner dimension.
    pub k: usize,
    /// Which GELU.
    pub form: Gelu,
    /// Whether it is the backward pass.
    pub backward: bool,
}

/// What a [`GeluProduct`] made.
#[derive(Clone)]
pub struct Activated {
    /// `hidden`, or in the backward pass its gradient.
    pub hidden: Tensor,
    /// `gelu(hidden)`.
    pub activated: Tensor,
    /// The column sums of each tile of the gradient.
    partials: Tensor,
}

impl GeluProduct<'_> {
    /// Its sizes and options.
    pub fn shape(&self) -> Result<GeluProductShape> {
        let ((m, k), backward) = (self.x.dims2()?, matches!(self.pass, GeluPass::Backward { .. }));
        Ok(GeluProductShape { m, n: self.weight.dim(usize::from(backward))?, k, form: self.form, backward })
    }

    /// All three tensors.
    pub fn operands(&self) -> [&Tensor; 3] {
        let (GeluPass::Forward { bias: third } | GeluPass::Backward { hidden: third }) = self.pass;
        [self.x, self.weight, third]
    }
}

impl GeluProductShape {
    /// Floating-point operations in the product.
    pub fn flops(&self) -> u64 {
        2 * (self.m * self.n) as u64 * self.k as u64
    }

    /// A small shape that runs the same code, and gives each block of a probe several tiles.
    pub fn to_probe(self) -> Self {
        Self { m: 8 * TILE[0] + 1, n: self.n.min(TILE[1] + self.n % TILE[1]), ..self }
    }

    fn launch(&self, source: &'static Source, kernel: &'static str) -> Launch {
        let launch = Launch::new(source, kernel).constant("BACKWARD", self.backward.into());
        launch.constant("TANH", usize::from(self.form == Gelu::Tanh))
    }
}

impl fmt::Display for GeluProductShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let end = if self.backward { "GELU's gradient" } else { "GELU" };
        write!(f, "bf16 {}x{}x{} with {end}", self.m, self.n, self.k)
    }
}

/// Its twin is in `gelu_product.cuh`.
#[repr(C)]
struct Operands<'a> {
    x: Buffer<'a>,
    weight: Buffer<'a>,
    /// The bias, or `hidden` in the backward pass.
    third: Buffer<'a>,
    hidden: Buffer<'a>,
    activated: Buffer<'a>,
    partials: Buffer<'a>,
    sizes: [usize; 3],
}

twin!(layout_is_cudas: struct Operands as Operands in "gelu_product.cuh" {
    x, weight, third, hidden, activated, partials, sizes as m
});

impl Argument for Operands<'_> {
    fn describe(&self) -> Option<String> {
        Some(format!("{:?}", self.sizes))
    }
}

impl Backend {
    /// Whether [`Self::gelu_product`] takes `product`.
    pub fn fuses_gelu(&self, product: GeluProduct) -> bool {
        let fits = |tensor: &Tensor| {
            Precision::of(tensor).is_ok_and(|precision| precision == Precision::Bf16)
                && (1..1 << 30).contains(&tensor.dims().iter().copied().max().unwrap_or(0))
                && tensor.dims().last().is_some_and(|width| width.is_multiple_of(8))
                && tensor.elem_count() > 0
                && Buffer::of(tensor).is_ok_and(|buffer| buffer.allows_lanes(8))
        };
        self.gpu().is_some_and(Gpu::runs_hopper_kernels) && product.operands().into_iter().all(fits)
    }

    fn gelu_operands<'a>(&'a self, product: &'a GeluProduct, made: &'a Activated) -> Result<(&'a Gpu, Operands<'a>)> {
        let (shape @ GeluProductShape { m, n, k, .. }, [x, weight, third]) = (product.shape()?, product.operands());
        let unfit = || Error::input(format!("the fused kernel cannot compute {shape} on these tensors"));
        let operands = Operands {
            x: self.buffer(x, m * k)?,
            weight: self.buffer(weight, n * k)?,
            third: self.buffer(third, if shape.backward { m * n } else { n })?,
            hidden: self.buffer(&made.hidden, m * n)?,
            activated: self.buffer(&made.activated, m * n)?,
            partials: Buffer::of(&made.partials)?,
            sizes: [m, n, k],
        };
        Ok((self.gpu().filter(|_| self.fuses_gelu(*product)).ok_or_else(unfit)?, operands))
    }

    /// Computes `product`, unchecked.
    pub fn gelu_product(&self, product: GeluProduct) -> Result<Activated> {
        let GeluProductShape { m, n, backward, .. } = product.shape()?;
        let made = Activated {
            hidden: self.output((m, n), Precision::Bf16)?,
            activated: self.output((m, n), Precision::Bf16)?,
            partials: self.output((if backward { m.div_ceil(TILE[0]) } else { 0 }, n), Precision::F32)?,
        };
        self.launch_gelu_product((product, &made), Buffer::ABSENT, 0)?;
        Ok(made)
    }

    /// Computes a backward pass's gradient again on other multiprocessors, and raises `flag` with `label` if any value differs.
    ///
    /// It stands in for a checksum, which GELU's derivative does not allow.
    pub fn repeat_gelu_product(&self, call: (GeluProduct, &Activated), flag: &FaultFlag, label: usize) -> Result<()> {
        self.launch_gelu_product(call, flag.buffer()?, label)
    }

    /// With a `flag` it is a repeat.
    fn launch_gelu_product(
        &self,
        (product, made): (GeluProduct, &Activated),
        flag: Buffer,
        label: usize,
    ) -> Result<()> {
        let shape @ GeluProductShape { m, n, k, backward, .. } = product.shape()?;
        let name = match (flag.is_present(), backward) {
            (true, true) => "repeat_gelu_product",
            (true, false) => return Err(Error::input("only a backward pass is repeated")),
            (false, true) => "gelu_product_backward",
            (false, false) => "gelu_product",
        };
        let (gpu, operands) = self.gelu_operands(&product, made)?;
        let rows = gpu.tensor_map(operands.x.address, [m, k], k, 64)?;
        let stored = if backward { [k, n] } else { [n, k] };
        let weights = gpu.tensor_map(operands.weight.address, stored, stored[1], 64)?;
        let pairs = self.persistent_blocks(gpu, 2 * m.div_ceil(2 * TILE[0]) * n.div_ceil(TILE[1])).div_ceil(2);
        let launch = shape.launch(&SOURCE, name).constant("REPEAT", flag.is_present().into());
        let launch = launch.element("ELEMENT", operands.x.element).grid(2 * pairs, 384).shared_bytes(SHARED_BYTES);
        gpu.launch(&launch, &[&rows, &weights, &operands, &flag, &label])
    }

    /// Finishes a backward pass's column sums into `sink`. As a step of its own, it is left out if that pass is rejected.
    pub fn gelu_bias_gradient(&self, made: &Activated, sink: &Sink) -> Result<()> {
        let gpu = self.gpu().ok_or_else(|| Error::input("only a GPU fuses GELU with a product"))?;
        self.finish_on_gpu(gpu, &made.partials, made.hidden.dim(1)?, &[Some(sink)])
    }

    /// Raises `flag` with `label` if a sampled output is wrong. Outputs that should not be finite are passed over.
    pub fn spot_check_gelu_product(
        &self,
        (product, made): (GeluProduct, &Activated),
        seed: u64,
        flag: &FaultFlag,
        label: usize,
    ) -> Result<()> {
        let (gpu, operands) = self.gelu_operands(&product, made)?;
        let launch = product.shape()?.launch(&SPOT_CHECK, "spot_check_gelu_product").blocks(SAMPLES);
        gpu.launch(&launch, &[&operands, &flag.buffer()?, &label, &seed])
    }
}
