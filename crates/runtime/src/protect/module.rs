use std::fmt;
use std::sync::Mutex;

use candle_core::{DType, Device, Module, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use crate::diagnosis::explain;
use crate::fault;
use crate::probe::{Job, Prober, Setup};
use crate::runtime::lock;
use crate::site::Pin;
use crate::start_up::cases;
use crate::{Error, ErrorKind, Fallback, Precision, Result, Route, Runtime, Site};

/// Where candle's own matrix products are right.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Target {
    /// The type to load weights in.
    pub dtype: DType,
    /// The device to load them on.
    pub device: Device,
}

impl Runtime {
    /// Probes `Tensor::matmul`, and returns the first that works of: the type asked for, f32, and f32 on the CPU.
    pub fn safe_target(&self) -> Result<Target> {
        self.target_for("*", self.0.asked)
    }

    fn target_for(&self, path: &str, precision: Precision) -> Result<Target> {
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

/// Reads weights in f32 and converts them. Some builders, such as a `VarMap`'s, ignore the type and device asked for.
struct Converted(VarBuilder<'static>);

impl Converted {
    fn convert(
        read: impl FnOnce(DType) -> candle_core::Result<Tensor>,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let is_narrow = matches!(dtype, DType::BF16 | DType::F16);
        read(if is_narrow { DType::F32 } else { dtype })?.detach().to_dtype(dtype)?.to_device(device)
    }
}

impl SimpleBackend for Converted {
    fn get(&self, shape: Shape, name: &str, init: Init, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        Self::convert(|dtype| self.0.get_with_hints_dtype(shape, name, init, dtype), dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        Self::convert(|dtype| self.0.get_unchecked_dtype(name, dtype), dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains_tensor(name)
    }
}

type Build<M> = Box<dyn Fn(&Target) -> candle_core::Result<M> + Send + Sync>;

/// Any candle module, built in a type and on a device that passed the probe, with casts at its edges.
///
/// It is for inference: its weights are copies that get no gradient. To train, use [`Linear`](super::Linear).
///
/// ```
/// # use candle_core::{DType, Module, Tensor};
/// # use sconce_runtime::{Runtime, protect::Protected};
/// let runtime = Runtime::options().open()?;
/// let weights = candle_nn::VarBuilder::zeros(DType::F32, runtime.device());
/// let head = Protected::new(&runtime, "head", weights, |weights| candle_nn::linear(8, 2, weights))?;
/// let y = head.forward(&Tensor::ones((4, 8), DType::F32, runtime.device())?)?;
/// assert_eq!(y.dims(), [4, 2]);
/// # Ok::<(), sconce_runtime::Error>(())
/// ```
pub struct Protected<M> {
    site: Site,
    build: Build<M>,
    built: Mutex<(M, Target)>,
}

impl<M> Protected<M> {
    /// Builds the module called `path`. `weights` should hold f32, since widening rounded weights restores nothing.
    pub fn new(
        runtime: &Runtime,
        path: &str,
        weights: VarBuilder<'static>,
        build: impl Fn(VarBuilder) -> candle_core::Result<M> + Send + Sync + 'static,
    ) -> Result<Self> {
        let site = runtime.site(path);
        let build: Build<M> = Box::new(move |target| {
            build(VarBuilder::from_backend(Box::new(Converted(weights.clone())), target.dtype, target.device.clone()))
        });
        let target = runtime.target_for(path, site.precision())?;
        if target.dtype != site.precision().dtype() {
            site.state.set_pin(Pin::Reported);
        }
        Ok(Self { built: Mutex::new((build(&target)?, target)), site, build })
    }

    /// Calls `forward` with the module and `x` in its type, for modules that take more than one tensor.
    ///
    /// A floating-point `x` gets a result of its own type, and any other gets f32. If the result is not finite, the
    /// module is built again in f32 and `forward` is called again.
    pub fn call(&self, x: &Tensor, forward: impl Fn(&mut M, &Tensor) -> candle_core::Result<Tensor>) -> Result<Tensor> {
        let mut built = lock(&self.built);
        let run = |(module, target): &mut (M, Target)| -> Result<Option<Tensor>> {
            let input = x.to_device(&target.device)?;
            let input = if x.dtype().is_float() { input.to_dtype(target.dtype)? } else { input };
            let y = forward(module, &input)?.to_dtype(DType::F32)?.to_device(self.site.runtime.device())?;
            Ok(self.site.summary(&y)?.largest.is_finite().then_some(y))
        };
        let mut y = run(&mut built)?;
        if y.is_none() && built.1.dtype != DType::F32 {
            let target = self.site.runtime.target_for(self.site.path(), Precision::F32)?;
            let mut wide = ((self.build)(&target)?, target);
            y = run(&mut wide)?;
            if y.is_some() {
                self.site.fall_back_to_f32(
                    self.site.precision(),
                    "its output is not finite in that type, and is in f32".into(),
                )?;
                *built = wide;
            }
        }
        let y = y.ok_or_else(|| {
            Error::new(ErrorKind::NonFinite, format!("the output of {} is not finite in f32", self.site.path()))
        })?;
        Ok(y.to_dtype(if x.dtype().is_float() { x.dtype() } else { DType::F32 })?.to_device(x.device())?)
    }
}

impl<M> fmt::Debug for Protected<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Protected").field("path", &self.site.path()).finish_non_exhaustive()
    }
}

impl<M: Module> Module for Protected<M> {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        Ok(self.call(x, |module, x| module.forward(x))?)
    }
}
