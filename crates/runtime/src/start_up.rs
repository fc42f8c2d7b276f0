//! Opening a runtime: choose the device, then find the best type and route that work on it.
//!
//! The start-up probe settles only what is broken at every size. A fault at some sizes is left to the probes of the
//! model's own shapes, so that it costs only the modules that have those shapes.

use std::sync::Arc;

use sconce_kernels::Backend;
use sconce_kernels::ops::gemm::GemmShape;

use crate::diagnosis::{Machine, explain};
use crate::fault::{self, Target};
use crate::options::RuntimeOptions;
use crate::placement::{DeviceId, DeviceRequest, Placement, place};
use crate::policy::{Ladder, Log, Pin, SitePolicy};
use crate::probe::{Job, Prober, Setup};
use crate::report::Fallback;
use crate::runtime::{Runtime, State};
use crate::{Error, ErrorKind, Precision, Result, Route};

/// The products that every route is tried on: a small one with odd tails, then a long one, then the other layouts.
pub(crate) fn cases(precision: Precision, on_gpu: bool, dense_only: bool) -> [(&'static str, GemmShape); 4] {
    let long =
        if on_gpu { GemmShape::plain(128, 4096, 4096, precision) } else { GemmShape::plain(32, 48, 4096, precision) };
    let odd = GemmShape { transposed: [false, true], bias: !dense_only, ..GemmShape::plain(19, 35, 37, precision) };
    let gradient = GemmShape { transposed: [true, false], ..GemmShape::plain(72, 136, 1028, precision) };
    let batched = GemmShape { batch: [1, 3], transposed: [false, true], ..GemmShape::plain(65, 65, 72, precision) };
    if dense_only {
        return [("odd tails", odd), ("plain", long), ("transposed", gradient), ("batched", batched)];
    }
    let gradient = GemmShape { output: Precision::F32, accumulate: true, ..gradient };
    [
        ("odd tails", odd),
        ("plain", long),
        ("transposed", gradient),
        ("batched", GemmShape { padding: [8, 8, 7], ..batched }),
    ]
}

pub(crate) fn gemm_job(options: &RuntimeOptions, route: Route, shape: GemmShape, seed: u64, timed: bool) -> Job {
    let target = Target { site: None, route: Some(route), precision: shape.input, k: shape.k, earlier: None };
    Job::Gemm { route, shape, symptom: fault::symptom(&options.faults, target), seed, timed }
}

/// Chooses the device, and says what there is to say about the machine.
pub(crate) fn choose_device(options: &RuntimeOptions, machine: &Machine) -> Result<DeviceId> {
    let place = |saved: Option<&str>| place(saved, options.device, &options.device_map, &machine.topology());
    // Weights were saved by one rank, so only a wish for the CPU says anything about the others.
    if let Some(rank) = options.local_rank.filter(|_| options.saved_on.as_deref() != Some("cpu")) {
        let own = DeviceId::Cuda(rank).to_string();
        let Placement { device, note } = place(Some(&own))?;
        if note.is_some() && device != DeviceId::Cpu {
            options.notify(format!("local rank {rank} sees no {own}, so it uses {device}"));
        }
        return Ok(device);
    }
    let placement = place(options.saved_on.as_deref())?;
    placement.note.into_iter().for_each(|note| options.notify(note));
    Ok(placement.device)
}

pub(crate) fn connect(options: &RuntimeOptions, machine: &Machine, setup: Setup) -> Result<(Prober, Backend)> {
    let shareable = machine.gpu(setup.device).is_none_or(|gpu| !gpu.exclusive);
    Prober::start(options, setup, shareable, || setup.open(options.sync))
}

impl RuntimeOptions {
    /// Opens the device and runs the start-up probe.
    pub fn open(self) -> Result<Runtime> {
        open(self)
    }
}

fn open(options: RuntimeOptions) -> Result<Runtime> {
    // Asking the driver takes a moment, and a run on the CPU has no need of it.
    let machine = if options.device == DeviceRequest::Exactly(DeviceId::Cpu) && options.saved_on.is_none() {
        Machine::unasked()
    } else {
        Machine::survey()
    };
    let device = choose_device(&options, &machine)?;
    if device != DeviceId::Cpu || options.device == DeviceRequest::Auto {
        machine.findings(device).into_iter().for_each(|finding| options.notify(finding));
    }

    let (log, best) = (Log::default(), options.best_simd()?);
    let on_cpu = best.and_below().map(|simd| Setup { device: DeviceId::Cpu, simd });
    let mut setups =
        (device != DeviceId::Cpu).then_some(Setup { device, simd: best }).into_iter().chain(on_cpu).peekable();
    let name = |setup: Setup| {
        if setup.device == DeviceId::Cpu {
            format!("cpu with {} instructions", setup.simd)
        } else {
            setup.device.to_string()
        }
    };
    while let Some(setup) = setups.next() {
        let has_bf16 = machine.gpu(setup.device).map(|gpu| gpu.has_bf16());
        let asked = options.precision.unwrap_or(if has_bf16 == Some(true) { Precision::Bf16 } else { Precision::F32 });
        let opened = connect(&options, &machine, setup).and_then(|(prober, backend)| {
            let precision = sound_precision(&options, &log, &prober, asked, has_bf16 == Some(false))?;
            Ok((prober, backend, precision))
        });
        let (prober, backend, precision) = match (opened, setups.peek()) {
            (Ok(opened), _) => opened,
            // A GPU that was asked for by name and does not open is the user's to deal with.
            (Err(error), Some(next))
                if error.kind() == ErrorKind::NoSafeRoute
                    || (setup.device != DeviceId::Cpu && options.device == DeviceRequest::Auto) =>
            {
                log.record(&options, Fallback::new("*", name(setup), name(*next), error))?;
                continue;
            }
            (Err(error), _) => return Err(error),
        };
        let mut ladder = Ladder::new(&backend, options.first_route)?;
        let precision = working_precision(&options, &log, &prober, &mut ladder, precision, backend.gpu().is_some())?;
        log.announce(&options);
        return Ok(Runtime(Arc::new(State {
            options,
            device: setup.device,
            backend,
            asked,
            precision,
            prober,
            ladder,
            log,
            passes: Default::default(),
            sites: Default::default(),
            replays: Arc::new(SitePolicy::new("*", Pin::None)),
            products: Default::default(),
            flops: Default::default(),
        })));
    }
    Err(Error::new(ErrorKind::NoSafeRoute, "no device computes correctly"))
}

/// `asked`, or f32 if the device lacks that type or our own kernels fail in it.
fn sound_precision(
    options: &RuntimeOptions,
    log: &Log,
    prober: &Prober,
    asked: Precision,
    lacks_bf16: bool,
) -> Result<Precision> {
    let problem = if asked == Precision::Bf16 && lacks_bf16 {
        "this GPU has no bf16, which came with Ampere. f16 would be faster here".to_string()
    } else {
        match prober.run(&Job::Kernels { precision: asked, name: None, seed: 0 })? {
            Ok(_) => return Ok(asked),
            Err(cause) => format!("the probe of Sconce's own kernels found {cause}"),
        }
    };
    if asked == Precision::F32 {
        return Err(Error::new(ErrorKind::NoSafeRoute, problem));
    }
    log.record(options, Fallback::new("*", asked, Precision::F32, problem))?;
    sound_precision(options, log, prober, Precision::F32, lacks_bf16)
}

/// `precision`, or f32 if no route multiplies in it. Routes that fail at every size are taken off the ladder.
fn working_precision(
    options: &RuntimeOptions,
    log: &Log,
    prober: &Prober,
    ladder: &mut Ladder,
    precision: Precision,
    on_gpu: bool,
) -> Result<Precision> {
    let mut condemned: Vec<(Route, String)> = Vec::new();
    for route in ladder.routes(precision).collect::<Vec<_>>() {
        let mut failures = Vec::new();
        for (index, (_, shape)) in cases(precision, on_gpu && route != Route::Host, false).into_iter().enumerate() {
            if index == 2 && failures.len() == 2 {
                break;
            }
            let verdict = prober.run(&gemm_job(options, route, shape, 0, false))?;
            failures.extend(verdict.err().map(|cause| (index, format!("the probe of {shape} found {cause}"))));
        }
        if let [(0, _), (1, reason)] = &failures[..] {
            ladder.condemn(route, precision);
            condemned.push((route, reason.clone()));
            continue;
        }
        if let Some((_, reason)) = failures.first() {
            ladder.suspicious = true;
            options.notify(format!("{route} fails at some shapes, so it will be used only where it passes: {reason}"));
        }
        if let Some((first, _)) = condemned.first() {
            let [from, to] = [*first, route].map(|route| format!("{precision} by {route}"));
            log.record(options, Fallback::new("*", from, to, explain(&condemned)))?;
        }
        return Ok(precision);
    }
    if precision == Precision::F32 {
        return Err(Error::new(
            ErrorKind::NoSafeRoute,
            format!("no route multiplies f32 correctly: {}", explain(&condemned)),
        ));
    }
    log.record(options, Fallback::new("*", precision, Precision::F32, explain(&condemned)))?;
    working_precision(options, log, prober, ladder, Precision::F32, on_gpu)
}
