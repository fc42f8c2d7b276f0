use candle_core::{DType, Device, Tensor};

use crate::diagnosis::explain;
use crate::fault;
use crate::probe::{Job, Prober, Setup, cases};
use crate::{Error, ErrorKind, Fallback, Precision, Result, Route, Runtime};

/// Where candle's own matrix products are right.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Target {
    /// The type to load weights in.
    pub dtype: DType,
    /// The device to load them on.
    pub device: Device,
}

impl Target {
    /// `x` on this device, and in this type if it holds floats.
    pub(super) fn place(&self, x: &Tensor) -> Result<Tensor> {
        let x = x.to_device(&self.device)?;
        Ok(if x.dtype().is_float() { x.to_dtype(self.dtype)? } else { x })
    }
}

impl Runtime {
    /// Probes `Tensor::matmul`, and returns the first that works of: the type asked for, f32, and f32 on the CPU.
    pub fn safe_target(&self) -> Result<Target> {
        self.target_for("*", self.0.asked)
    }

    pub(super) fn target_for(&self, path: &str, precision: Precision) -> Result<Target> {
        let (state, on_gpu) = (&self.0, self.device().is_cuda());
        let problem = |prober: &Prober, on_gpu: bool| -> Result<Option<String>> {
            for (_, shape) in cases(precision, on_gpu, true) {
                let target = fault::Target {
                    site: Some(path),
                    route: Some(Route::Candle),
                    precision,
                    k: shape.k,
                    earlier: None,
                };
                let symptom = fault::symptom(&state.options.faults, target);
                if let Err(cause) =
                    prober.run(&Job::Gemm { route: Route::Candle, shape, symptom, seed: 0, timed: false })?
                {
                    return Ok(Some(explain(&[(Route::Candle, format!("the probe of {shape} found {cause}"))])));
                }
            }
            Ok(None)
        };
        let Some(reason) = problem(&state.prober, on_gpu)? else {
            return Ok(Target { dtype: precision.dtype(), device: self.device().clone() });
        };
        if precision != Precision::F32 {
            self.record(Fallback::new(path, precision, Precision::F32, reason))?;
            return self.target_for(path, Precision::F32);
        }
        let cpu = Setup { device: crate::placement::DeviceId::Cpu, simd: state.options.best_simd()? };
        if on_gpu && problem(&Prober::start(&state.options, cpu, true, || cpu.open(false))?.0, false)?.is_none() {
            self.record(Fallback::new(path, state.device, cpu.device, reason))?;
            return Ok(Target { dtype: DType::F32, device: Device::Cpu });
        }
        Err(Error::new(ErrorKind::NoSafeRoute, format!("candle cannot multiply f32 correctly here: {reason}")))
    }
}
