use super::{FaultFlag, Gemm, GemmProbe, GemmShape, Pattern, Route};
use crate::suite::{Size, Trial};
use crate::{Precision, Result};

/// The checkers themselves: they must accept a right answer and reject a wrong one. No library is called.
pub(crate) fn check_checkers(trial: &mut Trial) -> Result<()> {
    if trial.rows == 0 {
        return Ok(());
    }
    let (backend, plain) =
        (&trial.backend, GemmShape::plain(trial.rows, trial.width.min(200), trial.width, trial.precision));
    let shape = GemmShape { batch: [1, 2], transposed: [true, false], padding: [1, 2, 3], accumulate: true, ..plain };
    let probe = GemmProbe::new(backend, &shape, Pattern::SameSign, trial.rng.bits(), false)?;
    let (gemm, flag) = (probe.gemm(), FaultFlag::new(backend)?);
    let sample = backend.sample_gemm(gemm, Route::Portable, trial.rng.bits())?;

    backend.fill_periodic(gemm.c, &probe.expected, [1, 1])?;
    backend.spot_check_gemm(gemm, &sample, &flag, 1)?;
    trial.require(probe.verdict(backend).is_ok() && flag.read(backend)?.is_none(), "a right product was rejected")?;

    backend.scale(&gemm.c.narrow(2, shape.m - 1, 1)?.narrow(3, shape.n - 1, 1)?, 1.05)?;
    backend.spot_check_gemm(gemm, &sample, &flag, 2)?;
    trial.require(probe.verdict(backend).is_err() && flag.read(backend)? == Some(2), "a wrong product was accepted")
}

/// The first route and the last rung on random operands in every layout, then the probe on planted faults.
pub(crate) fn check(trial: &mut Trial) -> Result<()> {
    let (m, n, k) = (trial.rows.min(131), trial.width.min(200), trial.width);
    let routes = [Some(trial.backend.routes(trial.precision)[0]), trial.backend.gpu().map(|_| Route::Host)];
    for (route, [a_transposed, b_transposed]) in routes
        .into_iter()
        .flatten()
        .flat_map(|route| [[false, true], [false, false], [true, false]].map(|layout| (route, layout)))
    {
        let (a, left) = trial.normal(if a_transposed { (k, m) } else { (m, k) }, trial.precision, 0.0, 1.0)?;
        let (b, right) = trial.normal(if b_transposed { (n, k) } else { (k, n) }, trial.precision, 0.0, 1.0)?;
        let output = if a_transposed { Precision::F32 } else { trial.precision };
        let ((bias, biases), c) = (trial.normal(n, output, 0.0, 1.0)?, trial.backend.output((m, n), output)?);
        let (a, b) = (if a_transposed { a.t()? } else { a }, if b_transposed { b.t()? } else { b });
        trial.backend.gemm(route, Gemm { bias: Some(&bias), ..Gemm::new(&a, &b, &c) })?;
        let term = |row: usize, column: usize, step: usize| {
            left[if a_transposed { step * m + row } else { row * k + step }]
                * right[if b_transposed { column * k + step } else { step * n + column }]
        };
        let expected: Vec<f64> =
            (0..m * n).map(|i| biases[i % n] + (0..k).map(|step| term(i / n, i % n, step)).sum::<f64>()).collect();
        // Slack for a long sum, and for a library that rounds before it adds the bias.
        trial.expect_within("product", &c, &expected, 2e-5 + output.roundoff())?;
    }
    // It has a size of its own, so once is enough.
    if trial.rows == Size::RAGGED.rows { check_sensitivity(trial) } else { Ok(()) }
}

/// Sconce's own 16-bit products, wherever the device has them.
pub(crate) fn check_own_routes(trial: &mut Trial) -> Result<()> {
    for route in [Route::TensorCores, Route::Amx, Route::Avx512Bf16] {
        if trial.rows > 0 && trial.backend.routes(trial.precision).contains(&route) {
            check_own_route(trial, route).map_err(|error| error.within(route))?;
        }
    }
    Ok(())
}

/// Against the probe's known answers, in every layout and with every ending.
fn check_own_route(trial: &mut Trial, route: Route) -> Result<()> {
    let backend = &trial.backend;
    let plain = GemmShape::plain(trial.rows, trial.width, trial.width, trial.precision);
    let wide = GemmShape { output: Precision::F32, ..plain };
    let shapes = [
        GemmShape { transposed: [false, true], bias: true, ..plain },
        // At the largest size a block takes several tiles.
        GemmShape { m: 3 * plain.m, padding: [8, 8, 8], ..plain },
        // A long sum, which is split.
        GemmShape { k: 9 * plain.k, transposed: [true, false], accumulate: true, ..wide },
        GemmShape { k: 9 * plain.k, transposed: [true, true], padding: [1, 2, 3], bias: true, ..plain },
        GemmShape { batch: [2, 3], transposed: [false, true], padding: [8, 8, 7], ..wide },
        GemmShape { batch: [1, 2], transposed: [true, false], accumulate: true, ..plain },
    ];
    for (shape, pattern) in shapes.into_iter().flat_map(|shape| Pattern::ALL.map(|pattern| (shape, pattern))) {
        let probe = GemmProbe::new(backend, &shape, pattern, trial.rng.bits(), false)?;
        backend.gemm(route, probe.gemm())?;
        trial.worst = trial.worst.max(probe.verdict(backend).map_err(|error| error.within(shape))?);
    }
    Ok(())
}

/// The probe must catch one tile that is 5% off, a 16-bit accumulator, and TF32 posing as f32.
fn check_sensitivity(trial: &mut Trial) -> Result<()> {
    let (backend, route, seed) = (&trial.backend, trial.backend.routes(trial.precision)[0], trial.rng.bits());
    let shape = GemmShape::plain(48, 64, 4096, trial.precision);
    let caught = |compute: &dyn Fn(Gemm) -> Result<()>| {
        let probe = GemmProbe::new(backend, &shape, Pattern::SameSign, seed, false)?;
        compute(probe.gemm()).map(|()| probe.verdict(backend).is_err())
    };
    trial.require(!caught(&|gemm| backend.gemm(route, gemm))?, "the probe rejects the first route")?;

    let bad_tile = |gemm: Gemm| {
        backend.gemm(route, gemm).and_then(|()| backend.scale(&gemm.c.narrow(2, 16, 8)?.narrow(3, 24, 8)?, 1.05))
    };
    trial.require(caught(&bad_tile)?, "the probe misses a tile that is 5% off")?;

    if trial.precision != Precision::F32 {
        let narrow_accumulator = |gemm: Gemm| {
            (0..shape.k).step_by(16).try_for_each(|start| {
                let (a, b) = (gemm.a.narrow(3, start, 16)?, gemm.b.narrow(2, start, 16)?);
                backend.gemm(route, Gemm { a: &a, b: &b, accumulate: start > 0, ..gemm })
            })
        };
        return trial.require(caught(&narrow_accumulator)?, "the probe misses a 16-bit accumulator");
    }
    let tf32 = |gemm: Gemm| match backend.gpu() {
        Some(gpu) if gpu.info().has_bf16() => backend.gemm(Route::CublasLtTf32, gemm),
        // f16 has the mantissa of TF32.
        _ => backend.gemm(
            route,
            Gemm { a: &backend.cast(gemm.a, Precision::F16)?, b: &backend.cast(gemm.b, Precision::F16)?, ..gemm },
        ),
    };
    trial.require(caught(&tf32)?, "the probe misses TF32 posing as f32")
}
