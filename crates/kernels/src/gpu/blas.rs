//! Matrix products through plain cuBLAS, and the column-major form that both cuBLAS libraries take.

use std::ffi::c_void;

use candle_core::cuda::cudarc::cublas::{CudaBlas, result, sys};

use crate::memory::{Element, View};
use crate::ops::gemm::Operands;
use crate::{Error, ErrorKind, Result, RouteFailure};

/// One operand as a column-major library sees it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Layout {
    pub(super) element: Element,
    pub(super) transposed: bool,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) leading: usize,
    pub(super) batch_stride: usize,
}

/// A row-major `C = A B` is the column-major `Cᵀ = Bᵀ Aᵀ`, so the operands are listed as B, A, C.
pub(super) struct ColumnMajor {
    pub(super) layouts: [Layout; 3],
    pub(super) batch: usize,
    /// The libraries batch over one axis. These are the operands' addresses at each step of the other.
    pub(super) calls: Vec<[usize; 3]>,
}

impl ColumnMajor {
    pub(super) fn of(operands: &Operands) -> Result<Self> {
        let views = [operands.b, operands.a, operands.c];
        let [outer, inner, ..] = operands.c.dims;
        if views
            .iter()
            .any(|view| view.dims.into_iter().chain([view.as_stored().strides[2]]).any(|size| size > i32::MAX as usize))
        {
            return Err(Error::new(ErrorKind::LaunchLimit, "cuBLAS takes no dimension of 2^31 or more"));
        }
        let merged = outer == 1 || views.iter().all(|view| view.strides[0] == inner * view.strides[1]);
        let (batch, batched_axis, looped) = match merged {
            true => (outer * inner, 1, 1),
            false if outer >= inner => (outer, 0, inner),
            false => (inner, 1, outer),
        };
        let layout = |view: View| {
            let stored = view.as_stored();
            Layout {
                element: view.buffer.element,
                transposed: view.is_transposed(),
                rows: stored.dims[3],
                columns: stored.dims[2],
                leading: stored.strides[2],
                batch_stride: if batch > 1 { view.strides[batched_axis] } else { 0 },
            }
        };
        let address = |view: View, step: usize| {
            view.buffer.address + step * view.strides[1 - batched_axis] * view.buffer.element.bytes()
        };
        let calls = (0..looped).map(|step| views.map(|view| address(view, step))).collect();
        Ok(Self { layouts: views.map(layout), batch, calls })
    }
}

fn data_type(layout: Layout) -> sys::cudaDataType {
    match layout.element {
        Element::BF16 => sys::cudaDataType::CUDA_R_16BF,
        Element::F16 => sys::cudaDataType::CUDA_R_16F,
        _ => sys::cudaDataType::CUDA_R_32F,
    }
}

fn operation(layout: Layout) -> sys::cublasOperation_t {
    if layout.transposed { sys::cublasOperation_t::CUBLAS_OP_T } else { sys::cublasOperation_t::CUBLAS_OP_N }
}

pub(super) fn status_error(status: impl std::fmt::Debug) -> Error {
    RouteFailure::error(format!("{status:?}"))
}

/// Takes no bias: the caller has put it in `C`.
pub(super) fn gemm(blas: &CudaBlas, operands: &Operands) -> Result<()> {
    let ColumnMajor { layouts: [a, b, c], batch, calls } = ColumnMajor::of(operands)?;
    let (m, n, k) = (c.rows as i32, c.columns as i32, operands.a.dims[3] as i32);
    let scalars = [operands.alpha, f32::from(u8::from(operands.accumulate))];
    let [alpha, beta] = [0, 1].map(|index| std::ptr::from_ref(&scalars[index]).cast::<c_void>());
    let (handle, compute) = (*blas.handle(), sys::cublasComputeType_t::CUBLAS_COMPUTE_32F);
    let algorithm = sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT;
    // Split-K would otherwise add its partial sums in the output type.
    let math = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    // SAFETY: the handle is live.
    unsafe { sys::cublasSetMathMode(handle, math) }.result().map_err(|error| status_error(error.0))?;
    for addresses in calls {
        let [a_data, b_data, c_data] = addresses.map(|address| address as *mut c_void);
        // SAFETY: the layouts describe views of live tensors whose shapes were checked against each other.
        #[rustfmt::skip]
        let status = unsafe {
            if batch == 1 {
                result::gemm_ex(
                    handle, operation(a), operation(b), m, n, k, alpha,
                    a_data, data_type(a), a.leading as i32,
                    b_data, data_type(b), b.leading as i32, beta,
                    c_data, data_type(c), c.leading as i32, compute, algorithm,
                )
            } else {
                result::gemm_strided_batched_ex(
                    handle, operation(a), operation(b), m, n, k, alpha,
                    a_data, data_type(a), a.leading as i32, a.batch_stride as i64,
                    b_data, data_type(b), b.leading as i32, b.batch_stride as i64, beta,
                    c_data, data_type(c), c.leading as i32, c.batch_stride as i64, batch as i32, compute, algorithm,
                )
            }
        };
        status.map_err(|error| status_error(error.0))?;
    }
    Ok(())
}
