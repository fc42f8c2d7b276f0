//! Copies and plain arithmetic on views.
//!
//! candle has all of this, but its CUDA kernels run only on the architecture that the program was built for.

pub(crate) mod reference;

use candle_core::{Shape, Tensor};

use crate::backend::Engine;
use crate::cpu::math::exp;
use crate::gpu::twin::twin;
use crate::gpu::{Argument, Launch, Source, cuda_source};
use crate::memory::{Buffer, View};
use crate::{Backend, Error, Precision, Result};

const SOURCE: Source = cuda_source!("strided.cu");
/// The most columns that one block of a GPU takes.
const SPAN: usize = 2048;

/// What is computed from each pair of values.
#[derive(Clone, Copy, Debug)]
#[repr(i64)]
pub enum Arithmetic {
    /// `a + b`.
    Add,
    /// `a - b`.
    Subtract,
    /// `a * b`.
    Multiply,
    /// `a / b`.
    Divide,
    /// The larger. A NaN in `a` stays.
    Maximum,
    /// The square root of `a`.
    SquareRoot,
    /// `a` itself.
    Copy,
    /// `a * sigmoid(a * b)`.
    Swish,
}

twin!(numbers_are_cudas: enum Arithmetic in "strided.cu" {
    Add as ADD, Subtract as SUBTRACT, Multiply as MULTIPLY, Divide as DIVIDE, Maximum as MAXIMUM,
    SquareRoot as SQUARE_ROOT, Copy as COPY, Swish as SWISH
});

impl Argument for Arithmetic {}

impl Arithmetic {
    #[inline(always)]
    fn apply(self, a: f32, b: f32) -> f32 {
        match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide => a / b,
            Self::Maximum if a < b => b,
            Self::SquareRoot => a.sqrt(),
            Self::Swish => a / (1.0 + exp(-a * b)),
            Self::Maximum | Self::Copy => a,
        }
    }
}

/// The right operand.
#[derive(Clone, Copy)]
enum Right<'a> {
    Values(&'a Tensor),
    /// It travels with the launch, since an upload would make the host wait.
    Number(f32),
}

impl Backend {
    /// `arithmetic` on `a` and `b`, which are broadcast to one shape of up to four axes. The result is f32.
    pub fn combine(&self, a: &Tensor, arithmetic: Arithmetic, b: &Tensor) -> Result<Tensor> {
        let shape = a.shape().broadcast_shape_binary_op(b.shape(), "combine")?;
        let result = self.output(&shape, Precision::F32)?;
        self.fill_with(&result, &a.broadcast_as(&shape)?, arithmetic, Right::Values(&b.broadcast_as(&shape)?))?;
        Ok(result)
    }

    /// [`Self::combine`] with the same `number` everywhere.
    pub fn combine_with_number(&self, a: &Tensor, arithmetic: Arithmetic, number: f64) -> Result<Tensor> {
        let result = self.output(a.shape(), Precision::F32)?;
        self.fill_with(&result, a, arithmetic, Right::Number(number as f32))?;
        Ok(result)
    }

    /// The square root of each value, in f32.
    pub fn square_root(&self, x: &Tensor) -> Result<Tensor> {
        self.combine(x, Arithmetic::SquareRoot, x)
    }

    /// Overwrites the view `target` with the values of the view `source`.
    pub fn copy_strided(&self, source: &Tensor, target: &Tensor) -> Result<()> {
        self.fill_with(target, source, Arithmetic::Copy, Right::Number(0.0))
    }

    /// The values of `x` in contiguous memory of their own.
    pub fn duplicate(&self, x: &Tensor) -> Result<Tensor> {
        let precision = match Precision::of(x) {
            Ok(precision) if self.gpu().is_some() && (x.rank() <= 4 || x.is_contiguous()) => precision,
            // Only users' models have other tensors on a GPU, and they need candle's kernels anyway.
            _ => return Ok(x.force_contiguous()?),
        };
        let copy = self.output(x.shape(), precision)?;
        if x.is_contiguous() {
            self.copy(x, &copy)?;
        } else {
            self.copy_strided(x, &copy)?;
        }
        Ok(copy)
    }

    /// `x` if it is contiguous, and otherwise a copy that is.
    pub fn contiguous(&self, x: &Tensor) -> Result<Tensor> {
        if x.is_contiguous() { Ok(x.clone()) } else { self.duplicate(x) }
    }

    /// Contiguous `parts` of one type, one after the other along the first axis. A single part is not copied.
    pub fn concatenate(&self, parts: &[Tensor]) -> Result<Tensor> {
        if let [whole] = parts {
            return Ok(whole.clone());
        }
        let first = parts.first().ok_or_else(|| Error::input("there is nothing to concatenate"))?;
        let mut dims = first.dims().to_vec();
        dims[0] = parts.iter().map(|part| part.dim(0)).sum::<candle_core::Result<_>>()?;
        let whole = self.output(Shape::from(dims), Precision::of(first)?)?;
        let mut start = 0;
        for part in parts {
            self.copy(part, &whole.narrow(0, start, part.dim(0)?)?)?;
            start += part.dim(0)?;
        }
        Ok(whole)
    }

    fn fill_with(&self, result: &Tensor, a: &Tensor, arithmetic: Arithmetic, b: Right) -> Result<()> {
        let left = self.view(a)?;
        let (right, number) = match b {
            Right::Values(b) => (self.view(b)?, 0.0),
            Right::Number(number) => (View { buffer: Buffer::ABSENT, ..left }, number),
        };
        let mut views = [self.view(result)?, left, right];
        if views.iter().any(|view| view.dims != views[0].dims) {
            return Err(Error::input(format!("cannot fill {:?} from {:?}", result.dims(), a.dims())));
        }
        if result.elem_count() == 0 {
            return Ok(());
        }
        if views[0].is_transposed() {
            views = views.map(|view| view.transposed());
        }
        let [result, a, b] = views;
        let [_, _, rows, columns] = result.dims;
        let lines = result.matrices() * rows;
        match &self.engine {
            Engine::Gpu(gpu) => {
                let threads = columns.next_multiple_of(32).min(256);
                let launch = Launch::new(&SOURCE, "strided").grid(lines * columns.div_ceil(SPAN), threads);
                gpu.launch(&launch, &[&a, &b, &result, &arithmetic, &SPAN, &number])
            }
            Engine::Cpu(_) if result.is_transposed() => Err(Error::input("neither rows nor columns are contiguous")),
            Engine::Cpu(simd) => {
                simd.map_rows(lines, columns, |lines| {
                    let mut left = vec![0.0; columns];
                    let mut right = vec![number; columns];
                    for (matrix, row) in lines.map(|line| (line / rows, line % rows)) {
                        read_row(&a, matrix, row, &mut left);
                        if b.buffer.is_present() {
                            read_row(&b, matrix, row, &mut right);
                        }
                        for (left, right) in left.iter_mut().zip(&right) {
                            *left = arithmetic.apply(*left, *right);
                        }
                        result.buffer.write(result.offset(matrix, row, 0), &left);
                    }
                });
                Ok(())
            }
        }
    }
}

fn read_row(view: &View, matrix: usize, row: usize, values: &mut [f32]) {
    match view.strides[3] {
        0 => values.fill(view.get(matrix, row, 0)),
        1 => view.buffer.read(view.offset(matrix, row, 0), values),
        _ => {
            for (column, value) in values.iter_mut().enumerate() {
                *value = view.get(matrix, row, column);
            }
        }
    }
}
