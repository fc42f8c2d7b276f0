//! A mixture of experts. The device routes, and multiplies all experts at once. Where it cannot, the host routes, and
//! each chosen expert runs on its own tokens.

use candle_core::Tensor;
use sconce_runtime::ops::{Epilogue, Matrix, RmsNorm, Routing, Stack, Visit};
use sconce_runtime::{Error, ErrorKind, Precision, Result};

use super::MoeConfig;
use super::linear::Linear;
use super::model::{Mlp, pick_rows};

pub(super) struct Experts {
    router: Linear,
    experts: Vec<Mlp>,
    /// The same weights as gates, ups and downs, unless the experts differ in format or have an adapter.
    stacks: Option<Box<[Stack; 3]>>,
    config: MoeConfig,
}

impl Experts {
    pub(super) fn new(router: Linear, experts: Vec<Mlp>, config: MoeConfig) -> Self {
        Self { router, experts, stacks: None, config }
    }

    /// The memory that it takes once loaded.
    pub(super) fn bytes(&self) -> usize {
        self.router.bytes() + self.expert_bytes()
    }

    pub(super) fn expert_bytes(&self) -> usize {
        self.experts.iter().map(|mlp| mlp.gate_up.bytes() + mlp.down.bytes()).sum()
    }

    /// Puts it on the device, each projection of all experts in one piece.
    pub(super) fn load(&mut self) -> Result<()> {
        self.router.load()?;
        let site = &self.router.site;
        let place = |read: &dyn Fn(&Mlp) -> Result<Matrix>| {
            site.place_each(self.experts.iter().map(read).collect::<Result<_>>()?)
        };
        let gates = place(&|mlp| mlp.gate_up.read(0))?;
        let ups = place(&|mlp| mlp.gate_up.read(1))?;
        let downs = place(&|mlp| mlp.down.read(0))?;
        for (index, mlp) in self.experts.iter_mut().enumerate() {
            mlp.gate_up.load_as(vec![gates[index].clone(), ups[index].clone()])?;
            mlp.down.load_as(vec![downs[index].clone()])?;
        }
        let is_adapted = self.experts.iter().any(|mlp| mlp.gate_up.update.is_some() || mlp.down.update.is_some());
        self.stacks = match [gates, ups, downs].map(|experts| site.stack(experts)) {
            [Some(gate), Some(up), Some(down)] if gate.format() == up.format() && !is_adapted => {
                Some(Box::new([gate, up, down]))
            }
            _ => None,
        };
        Ok(())
    }

    /// `x` plus each token's experts.
    pub(super) fn forward(&self, x: &Tensor, norm: RmsNorm) -> Result<Tensor> {
        let logits = self.router.forward(x, Some(norm), Epilogue::For(Precision::F32))?;
        match self.all_at_once(x, norm, &logits)? {
            Some(y) => Ok(y),
            None => self.one_at_a_time(x, norm, &logits),
        }
    }

    fn routing(&self) -> Routing {
        let Mlp { gate_up, down } = &self.experts[0];
        Routing {
            top: self.config.num_experts_per_tok,
            renormalise: self.config.norm_topk_prob,
            precision: gate_up.site.output_for(down.precision()),
        }
    }

    fn all_at_once(&self, x: &Tensor, norm: RmsNorm, logits: &Tensor) -> Result<Option<Tensor>> {
        let (first, second) = (&self.experts[0].gate_up.site, &self.experts[0].down.site);
        let Some([gate, up, down]) = self.stacks.as_deref() else { return Ok(None) };
        let Some(routes) = self.router.site.route(logits, self.routing())? else { return Ok(None) };
        let hidden = first.project_grouped(x, Some(norm), &routes, (gate, Some(up)), second.precision())?;
        let Some(hidden) = hidden else { return Ok(None) };
        let outputs = second.project_grouped(&hidden, None, &routes, (down, None), Precision::F32)?;
        outputs.map(|outputs| second.mix_experts(x, &outputs, &routes)).transpose()
    }

    fn one_at_a_time(&self, x: &Tensor, norm: RmsNorm, logits: &Tensor) -> Result<Tensor> {
        let (site, routing) = (&self.router.site, self.routing());
        let mut visits: Vec<(u32, Visit)> = Vec::new();
        for (token, logits) in (0..).zip(site.download(logits)?.chunks(self.config.num_experts)) {
            visits.extend(routing.choose(logits).into_iter().map(|visit| (token, visit)));
        }
        if visits.iter().any(|(_, visit)| visit.share.is_nan()) {
            return Err(Error::new(ErrorKind::NonFinite, format!("the output of {} is not finite", site.path())));
        }
        visits.sort_by_key(|(_, visit)| visit.expert);
        let tokens = Tensor::from_iter(visits.iter().map(|(token, _)| *token), x.device())?;
        let shares = Tensor::from_iter(visits.iter().map(|(_, visit)| visit.share), x.device())?;
        let (sums, mut first) = (site.duplicate(x)?, 0);
        for visits in visits.chunk_by(|(_, a), (_, b)| a.expert == b.expert) {
            let (tokens, shares) = (tokens.narrow(0, first, visits.len())?, shares.narrow(0, first, visits.len())?);
            let expert = &self.experts[visits[0].1.expert];
            let y = expert.forward(&pick_rows(site, x, &tokens)?, norm, Epilogue::For(Precision::F32))?;
            site.add_rows(&sums, &y, &tokens, &shares)?;
            first += visits.len();
        }
        Ok(sums)
    }
}
