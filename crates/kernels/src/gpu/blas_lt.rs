//! Matrix products through cuBLASLt.
//!
//! cudarc's safe wrapper runs "f32" as TF32 and cannot give f32 outputs for 16-bit inputs, so this one is our own.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::cuda::cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as DescAttribute, cublasLtMatmulPreferenceAttributes_t as Preference,
    cublasLtMatrixLayoutAttribute_t as LayoutAttribute,
};
use candle_core::cuda::cudarc::driver::{CudaSlice, CudaStream, DevicePtr};

use super::blas::{ColumnMajor, Layout, status_error};
use super::driver::driver_error;
use crate::memory::Element;
use crate::ops::gemm::{Operands, Route};
use crate::{Result, RouteFailure};

/// What NVIDIA recommends for Hopper and later.
const WORKSPACE_BYTES: usize = 32 << 20;
/// Generation meets a new shape at every prompt length, so the cache is emptied at this size.
const MAX_PLANS: usize = 4096;

fn check(status: sys::cublasStatus_t) -> Result<()> {
    status.result().map_err(|error| status_error(error.0))
}

/// A cuBLASLt object, destroyed with its owner.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> sys::cublasStatus_t);

// SAFETY: cuBLASLt's objects belong to no thread, and `BlasLt` uses them under its lock.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    fn create(
        create: impl FnOnce(*mut *mut T) -> sys::cublasStatus_t,
        destroy: unsafe fn(*mut T) -> sys::cublasStatus_t,
    ) -> Result<Self> {
        let mut object = std::ptr::null_mut();
        check(create(&raw mut object))?;
        Ok(Self(object, destroy))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object was created once and is destroyed once.
        unsafe { (self.1)(self.0) };
    }
}

/// Calls one of the `…SetAttribute` functions with a value's address and size.
macro_rules! set {
    ($setter:ident, $object:expr, $attribute:expr, $value:expr) => {{
        let value = $value;
        check(sys::$setter($object.0, $attribute, (&raw const value).cast(), size_of_val(&value)))
    }};
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    route: Route,
    layouts: [Layout; 3],
    batch: usize,
    alignments: [u32; 3],
    bias: bool,
}

struct Plan {
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

pub(super) struct BlasLt {
    plans: Mutex<HashMap<Key, Plan>>,
    handle: Owned<sys::cublasLtContext>,
    workspace: CudaSlice<u8>,
}

impl BlasLt {
    pub(super) fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        // Zeroed, or initcheck reports cuBLASLt's own split-K kernel for reading it.
        let workspace = stream.alloc_zeros(WORKSPACE_BYTES).map_err(driver_error)?;
        // SAFETY: the handle is written through a live pointer.
        unsafe {
            let handle = Owned::create(|handle| sys::cublasLtCreate(handle), |handle| sys::cublasLtDestroy(handle))?;
            Ok(Self { plans: Mutex::default(), handle, workspace })
        }
    }

    pub(super) fn gemm(&self, route: Route, operands: &Operands, stream: &CudaStream) -> Result<()> {
        let ColumnMajor { layouts, batch, calls } = ColumnMajor::of(operands)?;
        let alignments = [0, 1, 2].map(|operand| {
            let layout = layouts[operand];
            let strides = (layout.batch_stride * layout.element.bytes()) | 256;
            1 << calls.iter().fold(strides, |bits, call| bits | call[operand]).trailing_zeros()
        });
        let bias = operands.bias.address;
        let mut plans = self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        if plans.len() >= MAX_PLANS {
            plans.clear();
        }
        let plan = match plans.entry(Key { route, layouts, batch, alignments, bias: bias != 0 }) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let plan = self.plan(entry.key(), bias)?;
                entry.insert(plan)
            }
        };
        let (alpha, beta) = (operands.alpha, f32::from(u8::from(operands.accumulate)));
        let workspace = self.workspace.device_ptr(stream).0 as *mut c_void;
        let [a_layout, b_layout, c_layout] = plan.layouts.each_ref().map(|layout| layout.0);
        for addresses in calls {
            let [a, b, c] = addresses.map(|address| address as *mut c_void);
            let addend = c.wrapping_byte_add(operands.addend_offset);
            // SAFETY: the layouts describe views of live tensors whose shapes were checked against each other.
            #[rustfmt::skip]
            let status = unsafe {
                if bias != 0 {
                    set!(cublasLtMatmulDescSetAttribute, plan.operation, DescAttribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
                }
                sys::cublasLtMatmul(
                    self.handle.0, plan.operation.0, (&raw const alpha).cast(), a, a_layout, b, b_layout,
                    (&raw const beta).cast(), addend, c_layout, c, c_layout,
                    &raw const plan.algorithm, workspace, WORKSPACE_BYTES, stream.cu_stream().cast(),
                )
            };
            check(status)?;
        }
        Ok(())
    }

    fn plan(&self, key: &Key, bias: usize) -> Result<Plan> {
        let operation = operation(key, bias)?;
        let [a, b, c] = key.layouts.map(|layout| matrix_layout(layout, key.batch));
        let layouts = [a?, b?, c?];
        let [a, b, c] = layouts.each_ref().map(|layout| layout.0);
        let preference = preference(key.alignments)?;
        let rank = usize::from(key.route == Route::CublasLtSecond);
        let mut found = 0;
        // SAFETY: a result is plain numbers, all objects are live, and there is room for as many as are asked for.
        let results = unsafe {
            let mut results: [sys::cublasLtMatmulHeuristicResult_t; 2] = std::mem::zeroed();
            let (handle, wanted) = (self.handle.0, rank as i32 + 1);
            check(sys::cublasLtMatmulAlgoGetHeuristic(
                handle,
                operation.0,
                a,
                b,
                c,
                c,
                preference.0,
                wanted,
                results.as_mut_ptr(),
                &raw mut found,
            ))?;
            results
        };
        if found as usize <= rank {
            return Err(RouteFailure::error("cuBLASLt has no such algorithm for this shape"));
        }
        Ok(Plan { operation, layouts, algorithm: results[rank].algo })
    }
}

fn operation(key: &Key, bias: usize) -> Result<Owned<sys::cublasLtMatmulDescOpaque_t>> {
    let compute = match key.route {
        Route::CublasLtTf32 => sys::cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32,
        _ => sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
    };
    let [a_transposed, b_transposed, _] = key.layouts.map(|layout| i32::from(layout.transposed));
    // SAFETY: each attribute is given the type that cublasLt.h states for it.
    unsafe {
        let operation = Owned::create(
            |operation| sys::cublasLtMatmulDescCreate(operation, compute, sys::cudaDataType::CUDA_R_32F),
            |operation| sys::cublasLtMatmulDescDestroy(operation),
        )?;
        set!(cublasLtMatmulDescSetAttribute, operation, DescAttribute::CUBLASLT_MATMUL_DESC_TRANSA, a_transposed)?;
        set!(cublasLtMatmulDescSetAttribute, operation, DescAttribute::CUBLASLT_MATMUL_DESC_TRANSB, b_transposed)?;
        if key.bias {
            let epilogue = sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS as u32;
            set!(cublasLtMatmulDescSetAttribute, operation, DescAttribute::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)?;
            set!(cublasLtMatmulDescSetAttribute, operation, DescAttribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
        }
        Ok(operation)
    }
}

fn matrix_layout(layout: Layout, batch: usize) -> Result<Owned<sys::cublasLtMatrixLayoutOpaque_t>> {
    let element = match layout.element {
        Element::BF16 => sys::cudaDataType::CUDA_R_16BF,
        Element::F16 => sys::cudaDataType::CUDA_R_16F,
        _ => sys::cudaDataType::CUDA_R_32F,
    };
    let (rows, columns, leading) = (layout.rows as u64, layout.columns as u64, layout.leading as i64);
    let (count, stride) = (
        LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
        LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
    );
    // SAFETY: each attribute is given the type that cublasLt.h states for it.
    unsafe {
        let matrix = Owned::create(
            |matrix| sys::cublasLtMatrixLayoutCreate(matrix, element, rows, columns, leading),
            |matrix| sys::cublasLtMatrixLayoutDestroy(matrix),
        )?;
        set!(cublasLtMatrixLayoutSetAttribute, matrix, count, batch as i32)?;
        set!(cublasLtMatrixLayoutSetAttribute, matrix, stride, layout.batch_stride as i64)?;
        Ok(matrix)
    }
}

fn preference([a, b, c]: [u32; 3]) -> Result<Owned<sys::cublasLtMatmulPreferenceOpaque_t>> {
    // Split-K may add its partial sums in f32 only, which also keeps results the same from run to run.
    let reductions = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
    // SAFETY: each attribute is given the type that cublasLt.h states for it.
    unsafe {
        let preference = Owned::create(
            |preference| sys::cublasLtMatmulPreferenceCreate(preference),
            |preference| sys::cublasLtMatmulPreferenceDestroy(preference),
        )?;
        set!(
            cublasLtMatmulPreferenceSetAttribute,
            preference,
            Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            WORKSPACE_BYTES as u64
        )?;
        for (attribute, value) in [
            (Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reductions),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, c),
        ] {
            set!(cublasLtMatmulPreferenceSetAttribute, preference, attribute, value)?;
        }
        Ok(preference)
    }
}
