//! Every kernel against its f64 reference, with poisoned outputs.
//!
//! A new kernel joins the start-up probe, `doctor`, the tests and the sanitizer runs by being listed in [`KERNELS`].

use candle_core::{Shape, Tensor};

use crate::ops::gemm::FaultFlag;
use crate::ops::{adamw, attention, cast, columns, gather, gelu, gemm, layer_norm, noise, patches, softmax, summary};
use crate::ops::{
    causal, checksum, conv3x3, decoder, distance, experts, gelu_product, im2col, matrix, pick, pictures, project,
    shortlist, strided, token_norm, windows,
};
use crate::{Backend, Error, Precision, Result, Rng};

/// A kernel and its check.
pub struct Kernel {
    /// What reports call it.
    pub name: &'static str,
    /// Whether the start-up probe runs it. The others are probed when they are first used, products at the model's own shapes.
    pub at_start_up: bool,
    check: fn(&mut Trial) -> Result<()>,
}

const fn at_start_up(name: &'static str, check: fn(&mut Trial) -> Result<()>) -> Kernel {
    Kernel { name, at_start_up: true, check }
}

const fn on_first_use(name: &'static str, check: fn(&mut Trial) -> Result<()>) -> Kernel {
    Kernel { name, at_start_up: false, check }
}

/// All kernels.
pub const KERNELS: &[Kernel] = &[
    at_start_up("cast", cast::reference::check),
    at_start_up("column sums", columns::reference::check),
    at_start_up("gelu", |trial| gelu::reference::check(trial, gelu::Gelu::Erf)),
    at_start_up("layer norm", |trial| layer_norm::reference::check(trial, true)),
    at_start_up("softmax", softmax::reference::check),
    at_start_up("gather", gather::reference::check),
    at_start_up("patchify", patches::reference::check_patchify),
    at_start_up("patch loss", patches::reference::check_loss),
    at_start_up("noise", noise::reference::check),
    at_start_up("adamw", adamw::reference::check),
    at_start_up("summary", summary::reference::check),
    at_start_up("gemm checkers", gemm::reference::check_checkers),
    at_start_up("strided arithmetic", strided::reference::check),
    at_start_up("checksums", checksum::reference::check),
    at_start_up("weight formats", |trial| matrix::reference::check(trial, false)),
    at_start_up("decoder steps", decoder::reference::check),
    at_start_up("rotation", causal::reference::check_rotation),
    at_start_up("shortlist", shortlist::reference::check),
    on_first_use("direct products", project::reference::check),
    on_first_use("block formats", |trial| matrix::reference::check(trial, true)),
    on_first_use("expert routing", experts::reference::check_routing),
    on_first_use("grouped products", experts::reference::check_products),
    on_first_use("causal attention", causal::reference::check_attention),
    on_first_use("pick", pick::reference::check),
    on_first_use("gemm", gemm::reference::check),
    on_first_use("own gemm", gemm::reference::check_own_routes),
    on_first_use("fused attention", attention::reference::check),
    on_first_use("tanh gelu", |trial| gelu::reference::check(trial, gelu::Gelu::Tanh)),
    on_first_use("gelu products", gelu_product::reference::check),
    on_first_use("windows", windows::reference::check),
    on_first_use("direct convolution", conv3x3::reference::check),
    on_first_use("feature distance", distance::reference::check),
    on_first_use("pictures", pictures::reference::check),
    on_first_use("token norm", token_norm::reference::check),
    on_first_use("rms norm", |trial| layer_norm::reference::check(trial, false)),
    on_first_use("im2col", im2col::reference::check),
    on_first_use("sliding windows", im2col::reference::check_slide),
    on_first_use("rotary heads", crate::ops::rotary::reference::check),
    on_first_use("bands", patches::reference::check_bands),
];

/// The size of a trial. Each kernel makes its own shapes from these two numbers.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    /// What reports call it.
    pub name: &'static str,
    pub(crate) rows: usize,
    pub(crate) width: usize,
}

impl Size {
    /// Leaves a tail in every block but allows vector loads, as real models do.
    pub const RAGGED: Self = Self { name: "ragged", rows: 67, width: 200 };

    /// From no work at all to more than one wave of blocks.
    pub const ALL: [Self; 6] = [
        Self { name: "empty", rows: 0, width: 8 },
        Self { name: "smallest", rows: 1, width: 1 },
        Self { name: "exact block", rows: 64, width: 256 },
        Self::RAGGED,
        Self { name: "odd", rows: 131, width: 77 },
        Self { name: "large", rows: 1285, width: 1152 },
    ];
}

impl Kernel {
    /// Returns the worst error as a share of its tolerance, or an error if that is not at most 1.
    pub fn check(&self, backend: &Backend, precision: Precision, size: Size, seed: u64) -> Result<f64> {
        let mut trial = Trial::new(backend, precision, size, seed);
        (self.check)(&mut trial)?;
        Ok(trial.worst)
    }
}

/// One run of one kernel's check.
pub(crate) struct Trial {
    pub(crate) backend: Backend,
    pub(crate) precision: Precision,
    pub(crate) rows: usize,
    pub(crate) width: usize,
    pub(crate) rng: Rng,
    pub(crate) worst: f64,
}

/// Room for a few dozen f32 operations.
const ARITHMETIC_ERROR: f64 = 4e-6;

impl Trial {
    pub(crate) fn new(backend: &Backend, precision: Precision, Size { rows, width, .. }: Size, seed: u64) -> Self {
        Self { backend: backend.on_trial(), precision, rows, width, rng: Rng::new(seed), worst: 0.0 }
    }

    /// A tensor of normal values, and exactly those values for the reference.
    pub(crate) fn normal(
        &mut self,
        shape: impl Into<Shape>,
        precision: Precision,
        mean: f32,
        spread: f32,
    ) -> Result<(Tensor, Vec<f64>)> {
        let shape = shape.into();
        let values: Vec<f32> =
            (0..shape.elem_count()).map(|_| precision.round(mean + spread * self.rng.normal())).collect();
        let exact = values.iter().copied().map(f64::from).collect();
        Ok((self.backend.upload(values, shape, precision)?, exact))
    }

    /// A u32 tensor, which may be empty.
    pub(crate) fn indices(&self, values: &[u32]) -> Result<Tensor> {
        Ok(Tensor::from_iter(values.iter().copied().chain([0]), self.backend.device())?.narrow(0, 0, values.len())?)
    }

    /// Requires `got` to be `expected`, rounded once to its type.
    pub(crate) fn expect(&mut self, what: &str, got: &Tensor, expected: &[f64]) -> Result<()> {
        self.expect_within(what, got, expected, 0.0)
    }

    /// Like [`Self::expect`], with `slack` more error relative to each value plus the root mean square of all.
    pub(crate) fn expect_within(&mut self, what: &str, got: &Tensor, expected: &[f64], slack: f64) -> Result<()> {
        let precision = Precision::of(got)?;
        let got = self.backend.download(got)?;
        if got.len() != expected.len() {
            return Err(Error::failed(format!("{what} has {} values, not {}", got.len(), expected.len())));
        }
        let typical = (expected.iter().map(|value| value * value).sum::<f64>() / expected.len() as f64).sqrt().max(0.1);
        for (index, (&got, &expected)) in got.iter().zip(expected).enumerate() {
            let tolerance =
                precision.roundoff() * expected.abs() + (ARITHMETIC_ERROR + slack) * (expected.abs() + typical);
            let share = (f64::from(got) - expected).abs() / tolerance;
            if share.is_nan() || share > 1.0 {
                return Err(Error::failed(format!("{what}[{index}] is {got:e}, not {expected:e}")));
            }
            self.worst = self.worst.max(share);
        }
        Ok(())
    }

    /// Requires `check` to pass the right `result`, and to raise its flag once that is scaled by `factor`.
    pub(crate) fn expect_spot_check(
        &self,
        what: &str,
        result: &Tensor,
        factor: f32,
        check: impl Fn(&FaultFlag) -> Result<()>,
    ) -> Result<()> {
        let flag = FaultFlag::new(&self.backend)?;
        check(&flag)?;
        self.require(flag.read(&self.backend)?.is_none(), &format!("the spot check rejects a right {what}"))?;
        self.backend.scale(result, factor)?;
        check(&flag)?;
        self.require(flag.read(&self.backend)?.is_some(), &format!("the spot check accepts a wrong {what}"))
    }

    /// Requires a yes-or-no property.
    pub(crate) fn require(&self, holds: bool, otherwise: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(Error::failed(otherwise)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Simd;

    #[test]
    fn every_kernel_matches_its_reference_on_every_simd_path() {
        for simd in Simd::detect().and_below() {
            // The largest size adds nothing to the slower paths but time.
            let sizes = &Size::ALL[..if simd == Simd::detect() { 6 } else { 5 }];
            for precision in [Precision::F32, Precision::Bf16, Precision::F16] {
                for (kernel, size) in KERNELS.iter().flat_map(|kernel| sizes.iter().map(move |size| (kernel, size))) {
                    let outcome = kernel.check(&Backend::cpu(simd), precision, *size, 1);
                    assert!(outcome.is_ok(), "{} on {simd} in {precision}, {}: {outcome:?}", kernel.name, size.name);
                }
            }
        }
    }

    #[test]
    fn an_unwritten_output_fails() {
        let mut trial = Trial::new(&Backend::cpu(Simd::detect()), Precision::F32, Size::RAGGED, 0);
        let unwritten = trial.backend.output(3, Precision::F32).unwrap();
        assert!(trial.expect("output", &unwritten, &[0.0; 3]).unwrap_err().to_string().contains("NaN"));
    }
}
