//! What a [`Runtime`](crate::Runtime) is asked to be.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use crate::fault::Fault;
use crate::placement::{DeviceMap, DeviceRequest};
use crate::{Error, Precision, Result, Route, Simd};

/// How attention is computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AttentionMode {
    /// One kernel that never stores the scores, wherever the device and the shapes allow it.
    #[default]
    Fused,
    /// Two matrix products around a softmax.
    Eager,
}

impl FromStr for AttentionMode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "fused" => Ok(Self::Fused),
            "eager" => Ok(Self::Eager),
            _ => Err(Error::input(format!("unknown attention `{text}`: use fused or eager"))),
        }
    }
}

/// Settings for [`Runtime`](crate::Runtime). The default picks the first GPU or else the CPU, and that device's best safe type.
///
/// ```
/// use sconce_runtime::{Precision, Runtime};
///
/// let runtime = Runtime::options()
///     .device("cpu".parse()?)
///     .precision(Precision::Bf16)
///     .pin_f32("decoder.*")
///     .on_notice(|notice| eprintln!("note: {notice}"))
///     .open()?;
/// assert_eq!(runtime.precision(), Precision::Bf16);
/// # Ok::<(), sconce_runtime::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct RuntimeOptions {
    pub(crate) device: DeviceRequest,
    pub(crate) device_map: DeviceMap,
    pub(crate) saved_on: Option<String>,
    pub(crate) local_rank: Option<usize>,
    pub(crate) precision: Option<Precision>,
    pub(crate) pins: Vec<String>,
    pub(crate) strict: bool,
    pub(crate) sync: bool,
    pub(crate) faults: Vec<Fault>,
    pub(crate) first_route: Option<Route>,
    pub(crate) attention: AttentionMode,
    pub(crate) simd: Option<Simd>,
    pub(crate) probe_in_child: bool,
    pub(crate) probe_timeout: Option<Duration>,
    pub(crate) on_notice: Option<NoticeHandler>,
}

type NoticeHandler = Arc<dyn Fn(&str) + Send + Sync>;

impl fmt::Debug for RuntimeOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RuntimeOptions")
            .field("device", &self.device)
            .field("precision", &self.precision)
            .field("pins", &self.pins)
            .field("strict", &self.strict)
            .finish_non_exhaustive()
    }
}

impl RuntimeOptions {
    /// The device to compute on.
    pub fn device(self, device: DeviceRequest) -> Self {
        Self { device, ..self }
    }

    /// Renames the device given to [`Self::saved_on`].
    pub fn device_map(self, device_map: DeviceMap) -> Self {
        Self { device_map, ..self }
    }

    /// The device that the weights or config to be loaded name. It is kept if it exists, and remapped if not.
    pub fn saved_on(self, device: impl Into<String>) -> Self {
        Self { saved_on: Some(device.into()), ..self }
    }

    /// This process's number among several on a machine. It is placed as if saved on the GPU of that number.
    #[doc(hidden)]
    pub fn local_rank(self, local_rank: usize) -> Self {
        Self { local_rank: Some(local_rank), ..self }
    }

    /// The type to compute in. Without it, that is bf16 on a GPU that has it, and f32 elsewhere.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision: Some(precision), ..self }
    }

    /// Keeps the modules whose path matches `glob`, and those inside them, in f32. `*` crosses dots.
    pub fn pin_f32(mut self, glob: impl Into<String>) -> Self {
        self.pins.push(glob.into());
        self
    }

    /// Makes every fallback an [`ErrorKind::NoSafeRoute`](crate::ErrorKind::NoSafeRoute) error.
    pub fn strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }

    /// Waits for every launch, so that a device fault names its module and kernel.
    pub fn sync(self, sync: bool) -> Self {
        Self { sync, ..self }
    }

    /// Breaks matrix products underneath the probe, to see what the runtime does about it.
    pub fn inject_fault(mut self, fault: Fault) -> Self {
        self.faults.push(fault);
        self
    }

    /// Puts `route` at the top of the ladder.
    pub fn first_route(self, route: Route) -> Self {
        Self { first_route: Some(route), ..self }
    }

    /// How attention is computed.
    pub fn attention(self, attention: AttentionMode) -> Self {
        Self { attention, ..self }
    }

    /// The best vector instructions that the CPU may use. Without it, `SCONCE_SIMD` is read.
    pub fn simd(self, simd: Simd) -> Self {
        Self { simd: Some(simd), ..self }
    }

    /// Runs probes in a second copy of this program, so that a library that crashes or hangs takes only that down.
    /// The program must call [`serve_probes`](crate::serve_probes) first thing in `main`.
    pub fn probe_in_child(self, probe_in_child: bool) -> Self {
        Self { probe_in_child, ..self }
    }

    /// How long a probe in the child may take before it counts as hung. The default is a minute.
    pub fn probe_timeout(self, timeout: Duration) -> Self {
        Self { probe_timeout: Some(timeout), ..self }
    }

    /// Receives each fallback, remapping and diagnosis once, as a sentence for a person.
    pub fn on_notice(self, handler: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { on_notice: Some(Arc::new(handler)), ..self }
    }

    /// Passes a sentence to the handler given to [`Self::on_notice`].
    #[doc(hidden)]
    pub fn notify(&self, message: impl fmt::Display) {
        if let Some(handler) = &self.on_notice {
            handler(&message.to_string());
        }
    }

    pub(crate) fn best_simd(&self) -> Result<Simd> {
        let asked = match (self.simd, std::env::var("SCONCE_SIMD")) {
            (Some(simd), _) => simd,
            (None, Ok(text)) if !text.is_empty() => text.parse().map_err(|error: Error| error.within("SCONCE_SIMD"))?,
            _ => Simd::detect(),
        };
        Ok(asked.min(Simd::detect()))
    }
}
