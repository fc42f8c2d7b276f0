//! The windows of any convolution over channels-first images, as the rows of a matrix.
//!
//! [`windows`](super::windows) is faster, for channels-last grids whose size does not change.

pub(crate) mod reference;
mod slide;

use candle_core::Tensor;
pub use slide::{Reduction, Slide};

use crate::backend::Engine;
use crate::gpu::twin::twin;
use crate::gpu::{Argument, Launch, Source, cuda_source};
use crate::memory::Buffer;
use crate::{Backend, Error, Precision, Result};

const SOURCE: Source = cuda_source!("im2col.cu");

/// How a kernel slides along one axis of an image. Its twin is in the CUDA source.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Axis {
    input: usize,
    output: usize,
    kernel: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
}

twin!(layout_is_cudas: struct Axis as Axis in "im2col.cu" { input, output, kernel, stride, padding, dilation });

impl Argument for Axis {}

impl Axis {
    /// The axis that a sequence lacks.
    pub const FLAT: Self = Self { input: 1, output: 1, kernel: 1, stride: 1, padding: 0, dilation: 1 };

    /// Fails if the kernel does not fit the padded `input`.
    pub fn new(input: usize, kernel: usize, stride: usize, padding: usize, dilation: usize) -> Result<Self> {
        const LARGEST: usize = 1 << 30;
        if [input, kernel, stride, dilation].iter().any(|size| !(1..LARGEST).contains(size)) || padding >= LARGEST {
            return Err(Error::input(format!(
                "a convolution cannot have a size of {input}, a kernel of {kernel}, a stride of {stride}, a padding of \
                 {padding} and a dilation of {dilation}"
            )));
        }
        let span = dilation * (kernel - 1) + 1;
        let Some(room) = (input + 2 * padding).checked_sub(span) else {
            return Err(Error::input(format!(
                "a kernel that spans {span} does not fit {input} with a padding of {padding}"
            )));
        };
        Ok(Self { input, output: room / stride + 1, kernel, stride, padding, dilation })
    }

    /// The number of windows along it.
    pub fn output(&self) -> usize {
        self.output
    }

    /// Where `tap` of `window` lies, unless that is in the padding.
    #[inline(always)]
    fn position(&self, window: usize, tap: usize) -> Option<usize> {
        (window * self.stride + tap * self.dilation).checked_sub(self.padding).filter(|at| *at < self.input)
    }
}

/// The sizes of a convolution's input and windows.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    /// The input's channels.
    pub channels: usize,
    /// Down an image, and then across it.
    pub axes: [Axis; 2],
}

impl Convolution {
    /// The windows in one image.
    pub fn windows(&self) -> usize {
        self.axes[0].output * self.axes[1].output
    }

    /// The values in one window.
    pub fn window_len(&self) -> usize {
        self.channels * self.axes[0].kernel * self.axes[1].kernel
    }

    fn image_len(&self) -> usize {
        self.channels * self.axes[0].input * self.axes[1].input
    }

    /// Calls `visit(place in the matrix, place in the image)` for each of one image's values that is not padding.
    #[inline(always)]
    fn for_each_tap(&self, mut visit: impl FnMut(usize, usize)) {
        let [down, across] = self.axes;
        let taps = down.kernel * across.kernel;
        for window in 0..self.windows() {
            for tap in 0..taps {
                let y = down.position(window / across.output, tap / across.kernel);
                let x = across.position(window % across.output, tap % across.kernel);
                let (Some(y), Some(x)) = (y, x) else { continue };
                for channel in 0..self.channels {
                    visit(
                        (window * self.channels + channel) * taps + tap,
                        (channel * down.input + y) * across.input + x,
                    );
                }
            }
        }
    }
}

impl Backend {
    /// A row of `[channel, tap]` for each window of `images`, which are `[batch, channels, ..]`.
    pub fn im2col(&self, images: &Tensor, convolution: Convolution, precision: Precision) -> Result<Tensor> {
        let batch = images.dim(0)?;
        let output = self.output((batch * convolution.windows(), convolution.window_len()), precision)?;
        self.move_windows(Movement::ToMatrix, images, &output, batch, convolution)?;
        Ok(output)
    }

    /// The f32 gradient of the images in [`Self::im2col`], a row for each. No sum depends on timing.
    pub fn col2im(&self, gradient: &Tensor, convolution: Convolution) -> Result<Tensor> {
        let batch = gradient.dim(0)? / convolution.windows();
        let output = self.output((batch, convolution.image_len()), Precision::F32)?;
        self.move_windows(Movement::ToImages, &output, gradient, batch, convolution)?;
        Ok(output)
    }

    fn move_windows(
        &self,
        movement: Movement,
        images: &Tensor,
        matrix: &Tensor,
        batch: usize,
        convolution: Convolution,
    ) -> Result<()> {
        let image_len = convolution.image_len();
        let matrix_len = convolution.windows() * convolution.window_len();
        let images = self.optional(Some(images), batch * image_len)?;
        let matrix = self.optional(Some(matrix), batch * matrix_len)?;
        match &self.engine {
            Engine::Cpu(simd) => {
                simd.map_rows(
                    batch,
                    matrix_len,
                    #[inline(always)]
                    |range| {
                        let mut image = vec![0.0; image_len];
                        let mut windows = vec![0.0; matrix_len];
                        for index in range {
                            if movement == Movement::ToMatrix {
                                images.read(index * image_len, &mut image);
                                convolution.for_each_tap(|tap, pixel| windows[tap] = image[pixel]);
                                matrix.write(index * matrix_len, &windows);
                            } else {
                                matrix.read(index * matrix_len, &mut windows);
                                image.fill(0.0);
                                convolution.for_each_tap(|tap, pixel| image[pixel] += windows[tap]);
                                images.write(index * image_len, &image);
                            }
                        }
                    },
                );
                Ok(())
            }
            Engine::Gpu(gpu) => {
                let (kernel, written): (_, Buffer) = match movement {
                    Movement::ToMatrix => ("im2col", matrix),
                    Movement::ToImages => ("col2im", images),
                };
                let [down, across] = convolution.axes;
                let launch = Launch::new(&SOURCE, kernel).threads_for(written.len);
                gpu.launch(&launch, &[&images, &matrix, &convolution.channels, &down, &across])
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Movement {
    ToMatrix,
    ToImages,
}
