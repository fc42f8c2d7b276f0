use std::fmt;
use std::sync::Mutex;

use candle_core::{DType, Module, Tensor};
use candle_nn::VarBuilder;
use sconce_kernels::RouteFailure;

use super::Target;
use super::converted::Converted;
use crate::policy::Pin;
use crate::site::Site;
use crate::sync::lock;
use crate::{Error, ErrorKind, Precision, Result, Runtime};

/// The RMS difference from f32 that fails a check, as a share of the output's RMS. Rounding stays well below it.
const CHECK_TOLERANCE: f64 = 0.1;

type Build<M> = Box<dyn Fn(&Target) -> candle_core::Result<M> + Send + Sync>;
type Forward<'a, M> = &'a dyn Fn(&mut M, &Tensor) -> candle_core::Result<Tensor>;

/// Why a call gave no result in the module's type.
enum Trouble {
    NotFinite,
    /// A library refused a product.
    Refused(Error),
    /// Its RMS difference from f32, as a share.
    Differs(f64),
}

/// A built module, and what it may remember.
struct Instance<M> {
    module: M,
    target: Target,
    /// The input of the latest call that gave a result.
    last_input: Option<Tensor>,
    /// Whether a move to f32 has cost it what it kept from earlier calls.
    lost_state: bool,
    calls: u64,
    /// The module in f32, once a check has needed it.
    reference: Option<Box<Self>>,
}

impl<M> Instance<M> {
    fn new(build: &Build<M>, target: Target) -> Result<Self> {
        Ok(Self { module: build(&target)?, target, last_input: None, lost_state: false, calls: 0, reference: None })
    }
}

/// Any candle module, built in a type and on a device that passed the probe, with casts at its edges.
///
/// It is for inference: its weights are copies that get no gradient. To train, use [`nn`](crate::nn).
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
    check_every: u64,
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
        Ok(Self { instance: Mutex::new(Instance::new(&build, target)?), site, build, check_every: 0 })
    }

    /// Compares the first call's output, and then every `calls`th, with that of the module in f32. If they are more than a
    /// tenth apart, the module moves to f32. The calls since the last check may have been wrong too. 0 never checks.
    ///
    /// It keeps a second module in memory, and is for modules whose answer does not depend on earlier calls.
    #[must_use]
    pub fn check_every(self, calls: u64) -> Self {
        Self { check_every: calls, ..self }
    }

    /// Lends the module as it is built now, for instance to clear its cache. Nothing that `action` computes is checked.
    pub fn with_module<T>(&self, action: impl FnOnce(&mut M) -> T) -> T {
        action(&mut lock(&self.instance).module)
    }

    /// The type and the device that the module is built in now.
    pub fn target(&self) -> Target {
        lock(&self.instance).target.clone()
    }

    /// Calls `forward` with the module and `x` in its type, for modules that take more than one tensor.
    ///
    /// A floating-point `x` gets a result of its own type, and any other gets f32. If the result is not finite, or
    /// cuBLAS refuses a product, the module is built again in f32 and `forward` is called again.
    ///
    /// A new module lacks what the old one kept from earlier calls, such as a KV cache. So `forward` is first called on
    /// both with the previous input. If their answers differ, this call and all later ones fail with
    /// [`ErrorKind::NonFinite`], until [`Self::reset`].
    pub fn call(&self, x: &Tensor, forward: impl Fn(&mut M, &Tensor) -> candle_core::Result<Tensor>) -> Result<Tensor> {
        let mut instance = lock(&self.instance);
        if instance.lost_state {
            return Err(self.lost_state());
        }
        let y = match self.checked_output(&mut instance, x, &forward)? {
            Ok(y) => y,
            Err(trouble) => self.retry_in_f32(&mut instance, x, &forward, trouble)?,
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

    /// [`Self::output`], compared with f32 if that is due.
    fn checked_output(
        &self,
        instance: &mut Instance<M>,
        x: &Tensor,
        forward: Forward<M>,
    ) -> Result<Result<Tensor, Trouble>> {
        let is_due = self.check_every > 0 && instance.calls.is_multiple_of(self.check_every);
        instance.calls += 1;
        let y = match self.output(instance, x, forward)? {
            Ok(y) if is_due && instance.target.dtype != DType::F32 => y,
            outcome => return Ok(outcome),
        };
        let reference = match &mut instance.reference {
            Some(reference) => reference,
            none => none.insert(Box::new(self.in_f32()?)),
        };
        let expected = self.output(reference, x, forward)?.map_err(|trouble| self.fails_in_f32(trouble))?;
        let norm = |tensor: &Tensor| self.site.summary(&tensor.contiguous()?).map(|summary| summary.norm);
        let (error, size) = (norm(&(&y - &expected)?)?, norm(&expected)?);
        Ok(if error <= CHECK_TOLERANCE * size { Ok(y) } else { Err(Trouble::Differs(error / size)) })
    }

    fn in_f32(&self) -> Result<Instance<M>> {
        Instance::new(&self.build, self.site.runtime.target_for(self.site.path(), Precision::F32)?)
    }

    /// The output in f32, unless it or the input leaves the range of the module's type, or a library fails.
    fn output(&self, instance: &mut Instance<M>, x: &Tensor, forward: Forward<M>) -> Result<Result<Tensor, Trouble>> {
        let is_finite = |tensor: &Tensor| -> Result<bool> {
            let tensor = tensor.to_dtype(DType::F32)?.to_device(self.site.runtime.device())?;
            Ok(self.site.summary(&tensor)?.largest.is_finite())
        };
        let input = instance.target.place(x)?;
        // A layer that saturates, such as tanh, would hide this.
        if input.dtype() == DType::F16 && x.dtype() != DType::F16 && !is_finite(&input)? && is_finite(x)? {
            return Ok(Err(Trouble::NotFinite));
        }
        let precision =
            if instance.target.dtype == DType::F32 { Precision::F32 } else { self.site.runtime.precision() };
        let mut run = || {
            let y =
                forward(&mut instance.module, &input)?.to_dtype(DType::F32)?.to_device(self.site.runtime.device())?;
            self.site.inject_fault_in_module(precision, y)
        };
        match run() {
            Ok(y) => Ok(if is_finite(&y)? { Ok(y) } else { Err(Trouble::NotFinite) }),
            Err(error) if is_refusal(&error) => Ok(Err(Trouble::Refused(error))),
            Err(error) => Err(error),
        }
    }

    fn retry_in_f32(
        &self,
        instance: &mut Instance<M>,
        x: &Tensor,
        forward: Forward<M>,
        trouble: Trouble,
    ) -> Result<Tensor> {
        if instance.target.dtype == DType::F32 {
            return Err(self.fails_in_f32(trouble));
        }
        let narrow = self.site.precision();
        let reason = match &trouble {
            Trouble::NotFinite => "its output is not finite in that type".into(),
            Trouble::Refused(error) => format!("a product failed with {error}"),
            Trouble::Differs(share) => {
                format!("its output is {:.0}% off that in f32, and so may be those since its last check", 100.0 * share)
            }
        };
        if self.has_state(instance, forward)? {
            instance.lost_state = true;
            self.site.fall_back_to_f32(narrow, reason)?;
            return Err(self.lost_state());
        }
        let mut wide = self.in_f32()?;
        let y = self.output(&mut wide, x, forward)?.map_err(|trouble| self.fails_in_f32(trouble))?;
        self.site.fall_back_to_f32(narrow, reason)?;
        *instance = wide;
        Ok(y)
    }

    fn fails_in_f32(&self, trouble: Trouble) -> Error {
        let path = self.site.path();
        match trouble {
            Trouble::Refused(error) => Error::new(ErrorKind::NoSafeRoute, format!("{path} fails in f32 too: {error}")),
            _ => Error::new(ErrorKind::NonFinite, format!("the output of {path} is not finite in f32")),
        }
    }

    /// Whether earlier calls change the module's answer. Finding out spoils what it kept.
    fn has_state(&self, used: &mut Instance<M>, forward: Forward<M>) -> Result<bool> {
        let Some(x) = used.last_input.clone() else { return Ok(false) };
        let mut fresh = Instance::new(&self.build, used.target.clone())?;
        // The module itself is asked, underneath any injected fault.
        let answer = |instance: &mut Instance<M>| {
            let y = forward(&mut instance.module, &instance.target.place(&x).ok()?).ok()?;
            let values = y.to_dtype(DType::F32).ok()?.flatten_all().ok()?.to_vec1::<f32>().ok()?;
            Some(values.into_iter().map(f32::to_bits).collect::<Vec<_>>())
        };
        // Two failures say nothing, so they count as a difference.
        let from_used = answer(used);
        Ok(from_used.is_none() || from_used != answer(&mut fresh))
    }

    fn lost_state(&self) -> Error {
        let message = format!(
            "{} failed in a 16-bit type, and what it kept from earlier calls cannot move to f32",
            self.site.path()
        );
        Error::new(ErrorKind::NonFinite, message).advise(
            "Call `reset`, which builds it in f32, and feed the sequence again, or pin it to f32 from the start",
        )
    }
}

/// candle boxes cuBLAS's errors, so the name in the text is all there is to go by.
fn is_refusal(error: &Error) -> bool {
    error.is_caused_by::<RouteFailure>()
        || (error.kind() == ErrorKind::Failed && error.to_string().contains("CUBLAS_STATUS"))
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
