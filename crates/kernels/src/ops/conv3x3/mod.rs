//! ReLU and a 3 by 3 convolution in one kernel that unfolds nothing, and their backward pass. Hopper and bf16 only.
//!
//! Images are laid out as in [`super::windows`], and have zeros around them.

pub(crate) mod reference;

use std::fmt;

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

pub use reference::probe_conv3x3;

use super::gemm::FaultFlag;
use crate::gpu::twin::twin;
use crate::gpu::{Argument, Gpu, Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::{Backend, Error, Precision, Result};

const SOURCE: Source = cuda_source!("conv3x3.cu");
const SPOT_CHECK: Source = cuda_source!("check_conv3x3.cu");
/// As in the CUDA source.
const TAPS: usize = 9;
const SIDE: usize = 16;
const BOX: usize = 64;
const THREADS: usize = 640;
const SHARED_BYTES: usize = 211 << 10;
const SAMPLES: usize = 32;

/// Which of the two products it is.
#[derive(Clone, Copy)]
pub enum ConvPass<'a> {
    /// `conv(relu(x), weight) + bias`.
    Forward {
        /// A value for each output channel.
        bias: &'a Tensor,
    },
    /// The gradient of the forward pass's `input`, where `x` is that of its output.
    Backward {
        /// Before ReLU.
        input: &'a Tensor,
    },
}

/// The operands of one call.
#[derive(Clone, Copy)]
pub struct Conv3x3<'a> {
    /// A row for each pixel.
    pub x: &'a Tensor,
    /// The height and width of an image.
    pub grid: [usize; 2],
    /// A row of `[tap, input channel]` for each output channel.
    pub weight: &'a Tensor,
    /// The direction, with its third operand.
    pub pass: ConvPass<'a>,
}

/// The sizes of a [`Conv3x3`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Conv3x3Shape {
    /// The number of images, their height and their width.
    pub pixels: [usize; 3],
    /// Channels of the result.
    pub n: usize,
    /// Channels of `x`.
    pub k: usize,
    /// Whether it is the backward pass.
    pub backward: bool,
}

impl Conv3x3<'_> {
    /// Its sizes.
    pub fn shape(&self) -> Result<Conv3x3Shape> {
        let [height, width] = self.grid;
        let (rows, k) = self.x.dims2()?;
        let (outputs, unfolded) = self.weight.dims2()?;
        let backward = matches!(self.pass, ConvPass::Backward { .. });
        let n = if backward { unfolded / TAPS } else { outputs };
        Ok(Conv3x3Shape { pixels: [rows / (height * width).max(1), height, width], n, k, backward })
    }

    /// All three tensors.
    pub fn operands(&self) -> [&Tensor; 3] {
        let (ConvPass::Forward { bias: third } | ConvPass::Backward { input: third }) = self.pass;
        [self.x, self.weight, third]
    }
}

impl Conv3x3Shape {
    /// The length of an output's sum.
    pub fn terms(&self) -> usize {
        TAPS * self.k
    }

    /// Floating-point operations.
    pub fn flops(&self) -> u64 {
        2 * (self.rows() * self.n) as u64 * self.terms() as u64
    }

    /// A small shape that runs the same code, with more than one tile along each axis.
    pub fn to_probe(self) -> Self {
        let n = if self.tile_channels() == BOX { 3 * BOX } else { 4 * BOX };
        Self { pixels: [2, SIDE + 1, SIDE + 2], n, k: 2 * BOX, ..self }
    }

    fn rows(&self) -> usize {
        self.pixels.iter().product()
    }

    fn tile_channels(&self) -> usize {
        if self.n.is_multiple_of(2 * BOX) { 2 * BOX } else { BOX }
    }

    fn tiles(&self) -> usize {
        let [images, height, width] = self.pixels;
        images * height.div_ceil(SIDE) * width.div_ceil(SIDE) * (self.n / self.tile_channels())
    }

    fn weight_dims(&self) -> [usize; 2] {
        if self.backward { [self.k, TAPS * self.n] } else { [self.n, TAPS * self.k] }
    }
}

impl fmt::Display for Conv3x3Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pixels: [images, height, width], n, k, backward } = *self;
        let what = if backward { "a bf16 convolution's gradient" } else { "a bf16 convolution" };
        write!(f, "{what} from {k} to {n} channels, on {images} images of {width}x{height}")
    }
}

/// Its twin is in `conv3x3.cuh`.
#[repr(C)]
struct Operands<'a> {
    x: Buffer<'a>,
    weight: Buffer<'a>,
    third: Buffer<'a>,
    y: Buffer<'a>,
    sizes: [usize; 5],
}

twin!(layout_is_cudas: struct Operands as Operands in "conv3x3.cuh" { x, weight, third, y, sizes as images });

impl Argument for Operands<'_> {
    fn describe(&self) -> Option<String> {
        Some(format!("{:?}", self.sizes))
    }
}

/// One launch of the kernel.
struct Run<'a> {
    gpu: &'a Gpu,
    shape: Conv3x3Shape,
    blocks: usize,
    operands: Operands<'a>,
}

impl Run<'_> {
    /// With a `flag` nothing is stored, and the flag is raised with `label` if any output differs from what is there.
    fn launch(&self, flag: Buffer, label: usize) -> Result<()> {
        let Self { gpu, shape, blocks, operands } = self;
        let [images, height, width] = shape.pixels;
        let x =
            gpu.tiled_tensor_map(operands.x.address, [images, height, width, shape.k], [1, SIDE + 2, SIDE + 2, BOX])?;
        let weights = gpu.tiled_tensor_map(operands.weight.address, shape.weight_dims(), [BOX, BOX])?;
        let name = match (flag.is_present(), shape.backward) {
            (true, _) => "repeat_conv3x3",
            (false, true) => "conv3x3_backward",
            (false, false) => "conv3x3",
        };
        let launch = Launch::new(&SOURCE, name)
            .element("ELEMENT", operands.x.element)
            .constant("WIDTH", shape.tile_channels())
            .constant("BACKWARD", shape.backward.into())
            .constant("REPEAT", flag.is_present().into())
            .grid(*blocks, THREADS)
            .shared_bytes(SHARED_BYTES);
        gpu.launch(&launch, &[&x, &weights, operands, &flag, &label])
    }
}

impl Backend {
    /// Whether it has the kernel for operands in `precision`, and so many input and output `channels`.
    pub fn has_conv3x3(&self, precision: Precision, channels: [usize; 2]) -> bool {
        let fits = |channels: usize| channels > 0 && channels.is_multiple_of(BOX);
        self.gpu().is_some_and(Gpu::runs_hopper_kernels)
            && precision == Precision::Bf16
            && channels.into_iter().all(fits)
    }

    /// Whether [`Self::conv3x3`] takes `convolution`.
    pub fn fuses_conv3x3(&self, convolution: Conv3x3) -> bool {
        let Ok(shape) = convolution.shape() else { return false };
        let fits = |tensor: &Tensor| {
            Precision::of(tensor).is_ok_and(|precision| self.has_conv3x3(precision, [shape.k, shape.n]))
                && Buffer::of(tensor).is_ok_and(|buffer| buffer.allows_lanes(8))
        };
        (1..1 << 30).contains(&shape.rows()) && convolution.operands().into_iter().all(fits)
    }

    fn conv3x3_run<'a>(&'a self, convolution: &'a Conv3x3, y: &'a Tensor) -> Result<Run<'a>> {
        let shape @ Conv3x3Shape { pixels: [images, height, width], n, k, backward } = convolution.shape()?;
        let Some(gpu) = self.gpu().filter(|_| self.fuses_conv3x3(*convolution)) else {
            return Err(Error::input(format!("the fused kernel cannot compute {shape} on these tensors")));
        };
        let [x, weight, third] = convolution.operands();
        let operands = Operands {
            x: self.buffer(x, shape.rows() * k)?,
            weight: self.buffer(weight, n * shape.terms())?,
            third: self.buffer(third, if backward { shape.rows() * n } else { n })?,
            y: self.buffer(y, shape.rows() * n)?,
            sizes: [images, height, width, n, k],
        };
        Ok(Run { gpu, shape, blocks: self.persistent_blocks(gpu, shape.tiles()), operands })
    }

    /// Computes `convolution`, unchecked.
    pub fn conv3x3(&self, convolution: Conv3x3) -> Result<Tensor> {
        let shape = convolution.shape()?;
        let y = self.output((shape.rows(), shape.n), Precision::Bf16)?;
        self.conv3x3_run(&convolution, &y)?.launch(Buffer::ABSENT, 0)?;
        Ok(y)
    }

    /// Raises `flag` with `label` if a sampled value of `y` is wrong. Those that should not be finite are passed over.
    pub fn spot_check_conv3x3(
        &self,
        convolution: Conv3x3,
        y: &Tensor,
        seed: u64,
        flag: &FaultFlag,
        label: usize,
    ) -> Result<()> {
        let Run { gpu, shape, operands, .. } = self.conv3x3_run(&convolution, y)?;
        let launch = Launch::new(&SPOT_CHECK, "spot_check_conv3x3").constant("BACKWARD", shape.backward.into());
        gpu.launch(&launch.blocks(SAMPLES), &[&operands, &flag.buffer()?, &label, &seed])
    }

    /// Computes all of `y` again on other multiprocessors, and raises `flag` with `label` if any bit differs.
    ///
    /// It stands in for a checksum, which ReLU's gradient does not allow.
    pub fn repeat_conv3x3(&self, convolution: Conv3x3, y: &Tensor, flag: &FaultFlag, label: usize) -> Result<()> {
        self.conv3x3_run(&convolution, y)?.launch(flag.buffer()?, label)
    }
}
