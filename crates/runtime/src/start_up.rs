//! Opening a runtime: choose the device, then find the best type and route that work on it.
//!
//! The start-up probe settles only what is broken at every size. A fault at some sizes is left to the probes of the
//! model's own shapes, so that it costs only the modules that have those shapes.

use std::sync::Arc;

use sconce_kernels::Backend;

use crate::diagnosis::{Machine, explain};
use crate::options::RuntimeOptions;
use crate::placement::{DeviceId, DeviceRequest, Placement, place};
use crate::policy::{Ladder, Log, Pin, SitePolicy, TF32, tf32_works};
use crate::probe::{Job, Prober, Setup, cases, gemm_job};
use crate::report::Fallback;
use crate::runtime::{Runtime, State};
use crate::{Error, ErrorKind, Precision, Result, Route};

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
            let precision =
                StartUp { options: &options, log: &log, prober: &prober, backend: &backend }.sound_precision(asked)?;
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
        if let Some(route) = options.first_route.filter(|route| !backend.routes(precision).contains(route)) {
            options.notify(format!("the route {route} does not multiply {precision}, which this job computes in"));
        }
        let start_up = StartUp { options: &options, log: &log, prober: &prober, backend: &backend };
        let precision = start_up.working_precision(&mut ladder, precision)?;
        let tf32_everywhere = log.fallbacks().iter().any(|fallback| fallback.to == TF32);
        let flips_done = options.faults.iter().map(|_| Default::default()).collect();
        log.announce(&options);
        return Ok(Runtime(Arc::new(State {
            options,
            device: setup.device,
            backend,
            asked,
            precision,
            tf32_everywhere,
            tf32_works: Default::default(),
            flips_done,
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

/// The probes of one device.
struct StartUp<'a> {
    options: &'a RuntimeOptions,
    log: &'a Log,
    prober: &'a Prober,
    backend: &'a Backend,
}

impl StartUp<'_> {
    /// `asked`, or f32 if the device lacks that type or our own kernels fail in it.
    fn sound_precision(&self, asked: Precision) -> Result<Precision> {
        let lacks_bf16 = self.backend.gpu().is_some_and(|gpu| !gpu.info().has_bf16());
        let problem = if asked == Precision::Bf16 && lacks_bf16 {
            "this GPU has no bf16, which came with Ampere. f16 would be faster here".to_string()
        } else {
            match self.prober.run(&Job::Kernels { precision: asked, name: None, seed: 0 })? {
                Ok(_) => return Ok(asked),
                Err(cause) => format!("the probe of Sconce's own kernels found {cause}"),
            }
        };
        if asked == Precision::F32 {
            return Err(Error::new(ErrorKind::NoSafeRoute, problem));
        }
        self.give_up(asked, problem)?;
        self.sound_precision(Precision::F32)
    }

    /// `precision`, or f32 if no route multiplies in it. Routes that fail at every size are taken off the ladder.
    fn working_precision(&self, ladder: &mut Ladder, precision: Precision) -> Result<Precision> {
        let Self { options, log, prober, backend } = *self;
        let on_gpu = backend.gpu().is_some();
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
                options
                    .notify(format!("{route} fails at some shapes, so it will be used only where it passes: {reason}"));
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
        self.give_up(precision, explain(&condemned))?;
        self.working_precision(ladder, Precision::F32)
    }

    /// Moves every module from the 16-bit type `narrow` to the rung below it.
    fn give_up(&self, narrow: Precision, reason: String) -> Result<()> {
        let to =
            if tf32_works(self.options, self.prober, self.backend)? { TF32.into() } else { Precision::F32.to_string() };
        self.log.record(self.options, Fallback::new("*", narrow, to, reason))
    }
}
