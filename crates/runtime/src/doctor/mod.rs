//! A full examination of a machine: every route in every type, and every kernel.

mod program;

use std::fmt;

use rayon::prelude::*;
use sconce_kernels::Backend;
use sconce_kernels::ops::attention::AttentionShape;
use sconce_kernels::ops::gemm::GemmShape;
use sconce_kernels::suite::{KERNELS, Kernel, Size};
use serde::Serialize;

pub use self::program::{ProgramExamination, examine_program};
use crate::diagnosis::{Machine, cuda_version};
use crate::libraries::loaded_libraries;
use crate::placement::DeviceId;
use crate::policy::TF32;
use crate::probe::{Job, Passed, Prober, Setup, Verdict, cases, gemm_job};
use crate::start_up::{choose_device, connect};
use crate::{Precision, Result, Route, RuntimeOptions};

const PRECISIONS: [Precision; 3] = [Precision::F32, Precision::Bf16, Precision::F16];

/// How a check ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// The results were right.
    Pass,
    /// They were wrong, or there were none.
    Fail,
    /// The device cannot do this at all.
    Skip,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pass => "pass",
            Self::Fail => "FAIL",
            Self::Skip => "skip",
        })
    }
}

/// One row of the table.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// What was checked.
    pub name: String,
    /// `f32`, `tf32`, `bf16` or `f16`.
    pub dtype: String,
    /// How it ended.
    pub status: Status,
    /// The error and speed, or what went wrong.
    pub detail: String,
}

impl Check {
    /// A row from its parts.
    #[doc(hidden)]
    pub fn new(name: impl ToString, dtype: impl ToString, status: Status, detail: impl ToString) -> Self {
        Self { name: name.to_string(), dtype: dtype.to_string(), status, detail: detail.to_string() }
    }

    /// Sums up `verdicts`, stopping at the first failure.
    fn of(name: impl ToString, dtype: impl ToString, verdicts: impl Iterator<Item = Result<Verdict>>) -> Result<Self> {
        let (mut count, mut share, mut speed) = (0, 0f64, String::new());
        for verdict in verdicts {
            match verdict? {
                Err(cause) => return Ok(Self::new(name, dtype, Status::Fail, cause)),
                Ok(passed) => {
                    (count, share) = (count + 1, share.max(passed.share));
                    speed = passed.tflops.map_or(speed, |tflops| format!(", {tflops:.2} TFLOP/s"));
                }
            }
        }
        let plural = if count == 1 { "" } else { "s" };
        Ok(Self::new(
            name,
            dtype,
            Status::Pass,
            format!("{count} probe{plural}, error at most {share:.2} of the tolerance{speed}"),
        ))
    }
}

/// What [`examine`] found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Examination {
    /// The devices, the driver and the loaded libraries, as labels and values.
    pub machine: Vec<(String, String)>,
    /// Problems with the installation, each with its cure.
    pub findings: Vec<String>,
    /// The table.
    pub checks: Vec<Check>,
}

/// Probes the device that `options` choose, with `seeds` different sets of operands for each start-up probe.
pub fn examine(options: &RuntimeOptions, seeds: u64) -> Result<Examination> {
    let machine = Machine::survey();
    let setup = Setup { device: choose_device(options, &machine)?, simd: options.best_simd()? };
    let mut examination = Examination {
        machine: describe(&machine, setup),
        findings: machine.findings(setup.device),
        checks: Vec::new(),
    };
    let checks = &mut examination.checks;
    let (prober, backend) = match connect(options, &machine, setup) {
        Ok(connected) => connected,
        Err(error) => {
            checks.push(Check::new(format!("open {}", setup.device), Precision::F32, Status::Fail, error));
            return Ok(examination);
        }
    };
    let has_bf16 = backend.gpu().map(|gpu| gpu.info().has_bf16());
    for precision in PRECISIONS {
        if precision == Precision::Bf16 && has_bf16 == Some(false) {
            checks.push(Check::new("gemm", precision, Status::Skip, "this GPU has no bf16"));
            continue;
        }
        for route in backend.routes(precision).iter().copied().chain([Route::Candle]) {
            checks.push(check_route(options, &prober, &backend, route, precision, seeds)?);
        }
        if precision == Precision::F32 && has_bf16 == Some(true) {
            checks.push(check_route(options, &prober, &backend, Route::CublasLtTf32, precision, seeds)?);
        }
        checks.push(check_kernels(&prober, "own kernels", None, precision, seeds)?);
        let shape =
            AttentionShape { batch: 1, tokens: 81, heads: 2, head_dim: 72, precision, causal: false, padded: false };
        if backend.fuses_attention(&shape) {
            let dtype =
                if precision == Precision::F32 && has_bf16.is_some() { TF32.into() } else { precision.to_string() };
            let probe = |seed| prober.run(&Job::Attention { shape, backward: true, symptom: None, seed });
            checks.push(Check::of("fused attention", &dtype, (0..seeds).map(probe))?);
            let causal = check_kernels(&prober, "causal attention", Some("causal attention"), precision, 1)?;
            checks.push(Check { dtype, ..causal });
        }
        checks.push(check_kernels(&prober, "direct products", Some("direct products"), precision, 1)?);
    }
    for simd in backend.simd().into_iter().flat_map(|best| best.and_below().skip(1)) {
        let (prober, _) = connect(options, &machine, Setup { simd, ..setup })?;
        checks.push(check_kernels(&prober, &format!("own kernels, simd {simd}"), None, Precision::F32, seeds)?);
    }
    Ok(examination)
}

fn check_route(
    options: &RuntimeOptions,
    prober: &Prober,
    backend: &Backend,
    route: Route,
    precision: Precision,
    seeds: u64,
) -> Result<Check> {
    let side = if backend.gpu().is_some() { 4096 } else { 384 };
    // candle's route is timed with the copy into our output, which would only mislead.
    let timing = (route != Route::Candle).then_some(("timing", GemmShape::plain(side, side, side, precision), 0));
    let cases = cases(precision, backend.gpu().is_some(), route == Route::Candle);
    // cuBLASLt has no second choice for some small shapes, and that is no fault.
    let cases = &cases[if route == Route::CublasLtSecond { 1..2 } else { 0..4 }];
    let jobs = (0..seeds).flat_map(|seed| cases.iter().map(move |&(name, shape)| (name, shape, seed))).chain(timing);
    let verdicts = jobs.map(|(name, shape, seed)| {
        let verdict = prober.run(&gemm_job(options, route, shape, seed, name == "timing"))?;
        Ok(verdict.map_err(|cause| format!("{name}, {shape}: {cause}")))
    });
    Check::of(
        format!("gemm by {route}"),
        if route == Route::CublasLtTf32 { TF32.into() } else { precision.to_string() },
        verdicts,
    )
}

fn check_kernels(prober: &Prober, label: &str, name: Option<&str>, precision: Precision, seeds: u64) -> Result<Check> {
    Check::of(
        label,
        precision,
        (0..seeds).map(|seed| prober.run(&Job::Kernels { precision, name: name.map(Into::into), seed })),
    )
}

/// Runs every kernel against its f64 reference at every size, in this process, and in every type unless `options` names
/// one. It keeps to the kernels named in `only`, unless that is empty, and leaves out those in `skip`.
pub fn kernel_suite(options: &RuntimeOptions, only: &[String], skip: &[String]) -> Result<Vec<Check>> {
    let chosen = choose_kernels(only, skip)?;
    let setup = Setup { device: choose_device(options, &Machine::survey())?, simd: options.best_simd()? };
    let backend = setup.open(true)?;
    let run = |(kernel, precision): (&Kernel, Precision)| {
        let verdicts = Size::ALL.into_iter().map(|size| {
            let share =
                kernel.check(&backend, precision, size, 1).map_err(|error| format!("{} size: {error}", size.name));
            Ok(share.map(|share| Passed { share, tflops: None }))
        });
        Check::of(kernel.name, precision, verdicts)
    };
    let precisions = options.precision.as_ref().map_or(&PRECISIONS[..], std::slice::from_ref);
    let all: Vec<_> =
        chosen.into_iter().flat_map(|kernel| precisions.iter().map(move |precision| (kernel, *precision))).collect();
    // racecheck loses track of launches that several threads make at once. Zero means as many as there are cores.
    let threads = usize::from(std::env::var_os("SCONCE_SANITIZING").is_some());
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().map_err(crate::Error::failed)?;
    pool.install(|| all.into_par_iter().map(run).collect())
}

fn choose_kernels(only: &[String], skip: &[String]) -> Result<Vec<&'static Kernel>> {
    let names: Vec<&str> = KERNELS.iter().map(|kernel| kernel.name).collect();
    if let Some(unknown) = only.iter().chain(skip).find(|name| !names.contains(&name.as_str())) {
        return Err(crate::Error::input(format!("there is no kernel `{unknown}`. They are: {}", names.join(", "))));
    }
    let is_in = |list: &[String], kernel: &Kernel| list.iter().any(|name| name == kernel.name);
    let chosen: Vec<_> =
        KERNELS.iter().filter(|kernel| (only.is_empty() || is_in(only, kernel)) && !is_in(skip, kernel)).collect();
    if chosen.is_empty() {
        return Err(crate::Error::input("every chosen kernel is also skipped, so nothing would be checked"));
    }
    Ok(chosen)
}

fn describe(machine: &Machine, setup: Setup) -> Vec<(String, String)> {
    let build = if cfg!(feature = "cuda") { "with CUDA" } else { "without CUDA" };
    let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
    let mut facts = vec![
        ("sconce".into(), format!("{} {build}, on {os} {arch}", env!("CARGO_PKG_VERSION"))),
        ("cpu".into(), format!("{} threads, {} instructions", rayon::current_num_threads(), setup.simd)),
    ];
    match &machine.0 {
        Err(error) => facts.push(("gpu".into(), format!("none: {error}"))),
        Ok(survey) => {
            for (ordinal, gpu) in survey.gpus.iter().enumerate() {
                let gib = gpu.memory as f64 / f64::from(1 << 30);
                facts.push((
                    DeviceId::Cuda(ordinal).to_string(),
                    format!("{}, sm_{}, {gib:.1} GiB", gpu.name, gpu.capability),
                ));
            }
            let [driver, toolkit] = [survey.driver_version, survey.toolkit_version].map(cuda_version);
            facts.push(("driver".into(), format!("supports CUDA {driver}; built with CUDA {toolkit}")));
        }
    }
    facts.extend(loaded_libraries().iter().map(|path| ("library".into(), path.display().to_string())));
    let variables = ["CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "LD_PRELOAD", "NVIDIA_TF32_OVERRIDE"];
    facts.extend(
        variables.iter().filter_map(|name| Some(("variable".into(), format!("{name}={}", std::env::var(name).ok()?)))),
    );
    facts.push(("examined".into(), setup.device.to_string()));
    facts
}
