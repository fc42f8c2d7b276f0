//! What a probe is asked, and what it answers.

use std::time::Instant;

use rayon::prelude::*;
use sconce_kernels::Backend;
use sconce_kernels::ops::attention::{AttentionShape, probe_attention};
use sconce_kernels::ops::causal::{Heads, probe_causal_attention};
use sconce_kernels::ops::conv3x3::{Conv3x3Shape, probe_conv3x3};
use sconce_kernels::ops::experts::{GroupedShape, probe_grouped_product};
use sconce_kernels::ops::gelu_product::{GeluProductShape, probe_gelu_product};
use sconce_kernels::ops::gemm::{GemmProbe, GemmShape, Pattern};
use sconce_kernels::ops::project::{ProjectionShape, probe_projection};
use sconce_kernels::suite::{KERNELS, Size};
use serde::{Deserialize, Serialize};

use crate::fault::Symptom;
use crate::placement::DeviceId;
use crate::{Error, ErrorKind, Precision, Result, Route, Simd};

/// The device to probe.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub(crate) device: DeviceId,
    pub(crate) simd: Simd,
}

impl Setup {
    pub(crate) fn open(self, sync: bool) -> Result<Backend> {
        match self.device {
            DeviceId::Cuda(ordinal) => Backend::cuda(ordinal, sync, self.simd == Simd::None)
                .map_err(|error| error.within(format!("cannot open {}", self.device))),
            _ => Ok(Backend::cpu(self.simd)),
        }
    }
}

/// One probe. `symptom` is what an injected fault would do to the product that the probe stands for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Job {
    Gemm {
        route: Route,
        shape: GemmShape,
        symptom: Option<Symptom>,
        seed: u64,
        timed: bool,
    },
    Attention {
        shape: AttentionShape,
        backward: bool,
        symptom: Option<Symptom>,
        seed: u64,
    },
    CausalAttention {
        heads: Heads,
        precision: Precision,
        symptom: Option<Symptom>,
    },
    Projection {
        shape: ProjectionShape,
        symptom: Option<Symptom>,
    },
    GroupedProduct {
        shape: GroupedShape,
        symptom: Option<Symptom>,
    },
    GeluProduct {
        shape: GeluProductShape,
        symptom: Option<Symptom>,
    },
    Conv3x3 {
        shape: Conv3x3Shape,
        symptom: Option<Symptom>,
    },
    /// Our own kernels: those of the start-up probe, or the one named.
    Kernels {
        precision: Precision,
        name: Option<String>,
        seed: u64,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Passed {
    /// The worst error as a share of its tolerance.
    pub(crate) share: f64,
    pub(crate) tflops: Option<f64>,
}

/// A pass, or what went wrong.
pub(crate) type Verdict = Result<Passed, String>;

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    Passed(Passed),
    Failed(String),
    /// The context or the process is gone.
    Fatal(String),
    OutOfMemory(String),
}

impl Answer {
    pub(super) fn leaves_device_usable(&self) -> bool {
        !matches!(self, Self::Fatal(_))
    }

    pub(super) fn into_verdict(self, in_child: bool) -> Result<Verdict> {
        match self {
            Self::Passed(passed) => Ok(Ok(passed)),
            Self::Fatal(message) if !in_child => Err(Error::new(ErrorKind::DeviceFault, message)),
            Self::Failed(message) | Self::Fatal(message) => Ok(Err(message)),
            Self::OutOfMemory(message) => {
                Err(Error::new(ErrorKind::OutOfMemory, format!("no memory is left for a probe: {message}")))
            }
        }
    }
}

impl Job {
    pub(super) fn run(&self, backend: &Backend) -> Answer {
        match self.measure(backend) {
            Ok(passed) => Answer::Passed(passed),
            Err(error) if error.kind() == ErrorKind::DeviceFault => Answer::Fatal(error.to_string()),
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Answer::OutOfMemory(error.to_string()),
            Err(error) => Answer::Failed(error.to_string()),
        }
    }

    fn measure(&self, backend: &Backend) -> Result<Passed> {
        match *self {
            Self::Gemm { route, shape, symptom, seed, timed } => {
                let mut passed = Passed { share: 0.0, tflops: None };
                for pattern in Pattern::ALL {
                    let probe = GemmProbe::new(backend, &shape, pattern, seed, route == Route::CublasLtTf32)?;
                    backend.gemm(route, probe.gemm())?;
                    Symptom::strike(symptom, backend, probe.gemm().c)?;
                    passed.share = passed.share.max(probe.verdict(backend)?);
                    if timed && pattern == Pattern::SameSign {
                        passed.tflops = Some(shape.flops() as f64 / seconds_each(backend, route, &probe)? / 1e12);
                    }
                }
                Ok(passed)
            }
            Self::Attention { shape, backward, symptom, seed } => {
                let share = probe_attention(backend, shape, backward, seed, &|output| {
                    Symptom::strike(symptom, backend, output)
                })?;
                Ok(Passed { share, tflops: None })
            }
            Self::CausalAttention { heads, precision, symptom } => {
                let strike = |output: &_| Symptom::strike(symptom, backend, output);
                Ok(Passed { share: probe_causal_attention(backend, heads, precision, &strike)?, tflops: None })
            }
            Self::Projection { shape, symptom } => {
                let strike = |output: &_| Symptom::strike(symptom, backend, output);
                Ok(Passed { share: probe_projection(backend, shape, &strike)?, tflops: None })
            }
            Self::GroupedProduct { shape, symptom } => {
                let strike = |output: &_| Symptom::strike(symptom, backend, output);
                Ok(Passed { share: probe_grouped_product(backend, shape, &strike)?, tflops: None })
            }
            Self::GeluProduct { shape, symptom } => {
                let strike = |output: &_| Symptom::strike(symptom, backend, output);
                Ok(Passed { share: probe_gelu_product(backend, shape, &strike)?, tflops: None })
            }
            Self::Conv3x3 { shape, symptom } => {
                let strike = |output: &_| Symptom::strike(symptom, backend, output);
                Ok(Passed { share: probe_conv3x3(backend, shape, &strike)?, tflops: None })
            }
            Self::Kernels { precision, ref name, seed } => {
                let chosen = KERNELS
                    .par_iter()
                    .filter(|kernel| name.as_ref().map_or(kernel.at_start_up, |name| kernel.name == name));
                // In parallel, because on a first run most of the time goes to compiling.
                let shares = chosen.map(|kernel| {
                    kernel.check(backend, precision, Size::RAGGED, seed).map_err(|error| error.within(kernel.name))
                });
                Ok(Passed { share: shares.collect::<Result<Vec<_>>>()?.into_iter().fold(0.0, f64::max), tflops: None })
            }
        }
    }
}

fn seconds_each(backend: &Backend, route: Route, probe: &GemmProbe) -> Result<f64> {
    let (repeats, start) = (if backend.gpu().is_some() { 20 } else { 2 }, Instant::now());
    (0..repeats).try_for_each(|_| backend.gemm(route, probe.gemm()))?;
    backend.synchronize()?;
    Ok(start.elapsed().as_secs_f64() / f64::from(repeats))
}
