//! The rung between a 16-bit type and true f32. TF32 has the range of bf16 and the digits of f16.

use sconce_kernels::Backend;

use crate::options::RuntimeOptions;
use crate::probe::{Prober, cases, gemm_job};
use crate::{Precision, Result, Route};

/// What reports call it.
pub(crate) const TF32: &str = "tf32";

/// Whether the device has TF32, and it passes the start-up probe.
pub(crate) fn tf32_works(options: &RuntimeOptions, prober: &Prober, backend: &Backend) -> Result<bool> {
    if !backend.gpu().is_some_and(|gpu| gpu.info().has_bf16()) {
        return Ok(false);
    }
    for (_, shape) in cases(Precision::F32, true, false) {
        if prober.run(&gemm_job(options, Route::CublasLtTf32, shape, 0, false))?.is_err() {
            return Ok(false);
        }
    }
    Ok(true)
}
