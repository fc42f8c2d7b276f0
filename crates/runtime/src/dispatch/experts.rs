//! All experts of a layer as one product, routed on the device. Where that is refused, the caller routes on the host and
//! gives each expert to [`Site::project`].

use candle_core::Tensor;
use sconce_kernels::ops::decoder::RmsNorm;
use sconce_kernels::ops::experts::{GroupedProduct, GroupedShape, Routes, Routing, Stack};
use sconce_kernels::ops::matrix::Matrix;

use super::F16_MAX;
use super::rung::{Call, Probe, Rung, SpotCheck};
use crate::fault::Symptom;
use crate::pass::Direction::Forward;
use crate::probe::Job;
use crate::report::Fallback;
use crate::site::Site;
use crate::{Precision, Result};

const STEP_DOWN: [&str; 2] = ["grouped experts", "one expert at a time"];

impl Site {
    /// See [`sconce_kernels::Backend::stack`].
    pub fn stack(&self, experts: Vec<Matrix>) -> Option<Stack> {
        self.backend().stack(experts)
    }

    /// The visits of the tokens that have the f32 `logits`, or `None` if this device cannot be trusted to find them.
    pub fn route(&self, logits: &Tensor, routing: Routing) -> Result<Option<Routes>> {
        if !self.backend().routes_experts() {
            return Ok(None);
        }
        let state = &self.runtime.0;
        let job = Job::Kernels { precision: Precision::F32, name: Some("expert routing".into()), seed: 0 };
        if let Err(cause) = state.ladder.verdict(&state.prober, job.clone(), &job)? {
            let [from, to] = STEP_DOWN;
            self.runtime.record(Fallback::new(self.path(), from, to, format!("a probe found {cause}")))?;
            return Ok(None);
        }
        self.labelled(|backend| backend.route(logits, routing)).map(Some)
    }

    /// For each visit, its row of `norm(x)` times its expert's `weights`, for a module that computes in `consumer`. With
    /// `up`, that gates its products. `x` has a row for each token or for each visit.
    pub fn project_grouped(
        &self,
        x: &Tensor,
        norm: Option<RmsNorm>,
        routes: &Routes,
        (weights, up): (&Stack, Option<&Stack>),
        consumer: Precision,
    ) -> Result<Option<Tensor>> {
        self.labelled(|backend| {
            let (precision, tf32) = (self.precision(), self.allows_tf32()?);
            let y = self.unfilled((routes.visits(), weights.shape()[0]), self.output_for(consumer))?;
            let product = GroupedProduct { x, routes, weights, up, y: &y, products: None, precision, tf32 };
            let shape = product.shape()?;
            if !backend.projects_grouped(&shape) {
                return Ok(None);
            }
            let x = match norm {
                Some(norm) => backend.rms_norm(x, norm, precision)?,
                None => backend.cast(x, precision)?,
            };
            let rung = Grouped { site: self, product: GroupedProduct { x: &x, ..product }, shape, products: None };
            if self.attempt_or_report(rung, STEP_DOWN)?.is_none() {
                return Ok(None);
            }
            self.observe(&y).map(|()| Some(y))
        })
    }
}

struct Grouped<'a> {
    site: &'a Site,
    product: GroupedProduct<'a>,
    shape: GroupedShape,
    /// Where the kernel leaves its plain products, if they are to be checked.
    products: Option<Tensor>,
}

impl Grouped<'_> {
    fn with_products(&self) -> GroupedProduct<'_> {
        GroupedProduct { products: self.products.as_ref(), ..self.product }
    }
}

impl Rung for Grouped<'_> {
    type Output = ();

    fn call(&self) -> Call {
        Call::fused(self.product.precision, Forward, self.shape.each.k, self.shape.each.flops())
    }

    fn probe(&self, symptom: Option<Symptom>) -> Probe {
        Job::GroupedProduct { shape: self.shape.to_probe(), symptom }.into()
    }

    fn describe(&self) -> String {
        self.shape.to_string()
    }

    fn prepare_check(&mut self, _: u64, _: bool) -> Result<()> {
        let GroupedProduct { up, y, .. } = self.product;
        if up.is_some() || Precision::of(y)? != Precision::F32 {
            let shape = (1 + usize::from(up.is_some()), self.shape.each.tokens, self.shape.each.n);
            self.products = Some(self.site.unfilled(shape, Precision::F32)?);
        }
        Ok(())
    }

    fn launch(&self) -> Result<()> {
        self.site.backend().project_grouped(self.with_products())
    }

    fn result(&self, _: &()) -> &Tensor {
        self.product.y
    }

    fn spot_check(&self, _: &(), check: SpotCheck) -> Result<()> {
        self.site.backend().checksum_grouped(self.with_products(), check.flag, check.label)
    }

    fn what_is_out_of_range(&self) -> Result<Option<&'static str>> {
        let Self { site, product, .. } = *self;
        if !site.largest(product.x)?.is_finite() {
            return Ok(Some("input"));
        }
        let y = site.unfilled(product.y.shape(), Precision::F32)?;
        site.backend().project_grouped(GroupedProduct { y: &y, ..product })?;
        let largest = site.largest(&y)?;
        let overflows = Precision::of(product.y)? == Precision::F16 && largest.is_finite() && largest > F16_MAX;
        Ok(overflows.then_some("output"))
    }
}
