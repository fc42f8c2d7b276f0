use std::fmt;
use std::sync::Mutex;

use candle_core::{DType, Device, Module, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use super::Target;
use crate::policy::Pin;
use crate::site::Site;
use crate::sync::lock;
use crate::{Error, ErrorKind, Precision, Result, Runtime};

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
type Forward<'a, M> = &'a dyn Fn(&mut M, &Tensor) -> candle_core::Result<Tensor>;

/// A built module, and what it may remember.
struct Instance<M> {
    module: M,
    target: Target,
    /// The input of the latest call that gave a result.
    last_input: Option<Tensor>,
    /// Whether an overflow has cost it what it kept from earlier calls.
    lost_state: bool,
}

impl<M> Instance<M> {
    fn new(build: &Build<M>, target: Target) -> Result<Self> {
        Ok(Self { module: build(&target)?, target, last_input: None, lost_state: false })
    }
}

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
    instance: Mutex<Instance<M>>,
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
            site.policy.set_pin(Pin::Reported);
        }
        Ok(Self { instance: Mutex::new(Instance::new(&build, target)?), site, build })
    }

    /// Calls `forward` with the module and `x` in its type, for modules that take more than one tensor.
    ///
    /// A floating-point `x` gets a result of its own type, and any other gets f32. If the result is not finite, the
    /// module is built again in f32 and `forward` is called again.
    ///
    /// A new module lacks what the old one kept from earlier calls, such as a KV cache. So `forward` is first called on
    /// both with the previous input. If their answers differ, this call and all later ones fail with
    /// [`ErrorKind::NonFinite`], until [`Self::reset`].
    pub fn call(&self, x: &Tensor, forward: impl Fn(&mut M, &Tensor) -> candle_core::Result<Tensor>) -> Result<Tensor> {
        let mut instance = lock(&self.instance);
        if instance.lost_state {
            return Err(self.lost_state());
        }
        let y = match self.finite_output(&mut instance, x, &forward)? {
            Some(y) => y,
            None => self.retry_in_f32(&mut instance, x, &forward)?,
        };
        instance.last_input = Some(x.detach());
        let dtype = if x.dtype().is_float() { x.dtype() } else { DType::F32 };
        Ok(self.site.narrow("the output", &y, dtype)?.to_device(x.device())?)
    }

    /// Builds the module anew, without anything that it kept from earlier calls. After an overflow it is built in f32.
    pub fn reset(&self) -> Result<()> {
        let target = self.site.runtime.target_for(self.site.path(), self.site.precision())?;
        *lock(&self.instance) = Instance::new(&self.build, target)?;
        Ok(())
    }

    /// The output in f32, or `None` if it or the input leaves the range of the module's type.
    fn finite_output(&self, instance: &mut Instance<M>, x: &Tensor, forward: Forward<M>) -> Result<Option<Tensor>> {
        let is_finite = |tensor: &Tensor| -> Result<bool> {
            let tensor = tensor.to_dtype(DType::F32)?.to_device(self.site.runtime.device())?;
            Ok(self.site.summary(&tensor)?.largest.is_finite())
        };
        let mut input = x.to_device(&instance.target.device)?;
        if x.dtype().is_float() {
            input = input.to_dtype(instance.target.dtype)?;
        }
        // A layer that saturates, such as tanh, would hide this.
        if input.dtype() == DType::F16 && x.dtype() != DType::F16 && !is_finite(&input)? && is_finite(x)? {
            return Ok(None);
        }
        let y = forward(&mut instance.module, &input)?.to_dtype(DType::F32)?.to_device(self.site.runtime.device())?;
        Ok(is_finite(&y)?.then_some(y))
    }

    fn retry_in_f32(&self, instance: &mut Instance<M>, x: &Tensor, forward: Forward<M>) -> Result<Tensor> {
        let (runtime, path) = (&self.site.runtime, self.site.path());
        let not_finite = || Error::new(ErrorKind::NonFinite, format!("the output of {path} is not finite in f32"));
        if instance.target.dtype == DType::F32 {
            return Err(not_finite());
        }
        let narrow = self.site.precision();
        if self.has_state(instance, forward)? {
            instance.lost_state = true;
            self.site.fall_back_to_f32(narrow, "its output is not finite in that type".into())?;
            return Err(self.lost_state());
        }
        let mut wide = Instance::new(&self.build, runtime.target_for(path, Precision::F32)?)?;
        let y = self.finite_output(&mut wide, x, forward)?.ok_or_else(not_finite)?;
        self.site.fall_back_to_f32(narrow, "its output is not finite in that type, and is in f32".into())?;
        *instance = wide;
        Ok(y)
    }

    /// Whether earlier calls change the module's answer. Finding out spoils what it kept.
    fn has_state(&self, used: &mut Instance<M>, forward: Forward<M>) -> Result<bool> {
        let Some(x) = used.last_input.clone() else { return Ok(false) };
        let mut fresh = Instance::new(&self.build, used.target.clone())?;
        let answer = |instance: &mut Instance<M>| {
            let y = self.finite_output(instance, &x, forward).ok()??;
            self.site.download(&y).ok()
        };
        let from_used = answer(used);
        Ok(from_used.is_none() || from_used != answer(&mut fresh))
    }

    fn lost_state(&self) -> Error {
        let message = format!(
            "the output of {} is not finite in a 16-bit type, and what it kept from earlier calls cannot move to f32",
            self.site.path()
        );
        Error::new(ErrorKind::NonFinite, message).advise(
            "Call `reset`, which builds it in f32, and feed the sequence again, or pin it to f32 from the start",
        )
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
